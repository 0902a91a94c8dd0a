"""No trial reads or writes a remote compile cache, however it is enabled."""

import pytest

# torch imports `redis` for its remote caches. This one has no server, and logs each access.
REDIS = """
    import os
    def log_access(operation, key):
        origin = "trial" if "GPUDEBUG_CACHE" in os.environ else "run"
        with open(os.environ["ACCESS_LOG"], "a") as log:
            print(origin, operation, key.split(":")[1], file=log)
    class Redis:
        def __init__(self, **kwargs): pass
        def get(self, key): log_access("get", key)
        def set(self, key, data): log_access("set", key)
"""
TRITON_BACKEND = """
    import redis
    from triton.runtime.cache import RemoteCacheBackend
    class Backend(RemoteCacheBackend):
        def __init__(self, key): pass
        def get(self, filenames):
            redis.log_access("get", ":triton")
            return {}
        def put(self, filename, data): redis.log_access("set", ":triton")
"""
SUITE = """
    import os, subprocess, sys
    import pytest, torch, torch._dynamo, triton.knobs
    from triton.runtime import cache
    import triton_backend

    CHILD = '''
    from triton.runtime import cache
    cache.get_cache_manager("00").get_file("kernel")
    '''

    @pytest.fixture
    def remote_config():
        triton.knobs.cache.manager_class = cache.RemoteCacheManager
        triton.knobs.cache.remote_manager_class = triton_backend.Backend
        torch._dynamo.config.automatic_dynamic_remote_pgo = True
        torch._functorch.config.enable_remote_autograd_cache = True
        torch.compiler.config.job_id = "job"

    def test_fails(remote_config):
        cache.get_cache_manager("00").put(b"binary", "kernel")
        variables = {"TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager"}
        variables["TRITON_REMOTE_CACHE_BACKEND"] = "triton_backend:Backend"
        subprocess.run([sys.executable, "-c", CHILD], check=True, env=os.environ | variables)
        options = {"fx_graph_remote_cache": True, "fx_graph_cache": True}
        torch.compile(lambda x: x.t(), options=options)(torch.ones(2, 2))
        print("ended", file=open(os.environ["ACCESS_LOG"], "a"))
        assert 0
"""
VARIABLES = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "1",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "1",
    "TRITON_CACHE_MANAGER": "triton.runtime.cache:RemoteCacheManager",
    "TRITON_REMOTE_CACHE_BACKEND": "triton_backend:Backend",
}


def test_only_the_real_run_accesses_remote_caches(project):
    pytest.importorskip("triton")
    project.write("site/redis.py", REDIS)
    project.write("site/triton_backend.py", TRITON_BACKEND)
    project.write("test_a.py", SUITE)
    paths = {"PYTHONPATH": "site", "ACCESS_LOG": "access.log", "TRITON_CACHE_DIR": "triton"}
    paths["TORCHINDUCTOR_CACHE_DIR"] = "inductor"
    run = project.run(
        "--gpudebug=auto",
        "--gpudebug-writable=access.log",
        **VARIABLES,
        **{name: str(project.path / each) for name, each in paths.items()},
    )
    accesses = project.read("access.log").splitlines()
    caches = ("fx-graph-v1", "autograd-experimental", "dynamo-pgo", "triton")
    assert set(accesses) == {"ended"} | {f"run {operation} {name}" for operation in ("get", "set") for name in caches}
    assert run["test_fails"]["cause"] == "not_compiler"
    assert accesses.count("ended") >= 1 + len(run["test_fails"]["trials"]) > 1
