from collections import OrderedDict

import torch


def attend(cache, name, query):
    memory = cache[name]
    cache.move_to_end(name)
    scores = memory @ query / 2.0
    weights = scores.softmax(dim=0)
    return weights @ memory


def serve(fn):
    torch.manual_seed(13)
    cache = OrderedDict((name, torch.randn(5, 4)) for name in ("system", "draft", "notes"))
    answer = fn(cache, "system", torch.randn(4))
    evicted, _ = cache.popitem(last=False)
    return answer, evicted


def test_least_recently_used_prompt_is_evicted():
    want, want_evicted = serve(attend)
    got, got_evicted = serve(torch.compile(attend))
    torch.testing.assert_close(got, want)
    assert got_evicted == want_evicted
