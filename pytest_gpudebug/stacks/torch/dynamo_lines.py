"""Records the lines that Dynamo traces, and stops tracing at a disabled one.

The line search requires monotonicity: disabling a step must not untrace any step that was recorded before it.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ... import locations
from ...trials.spec import Step
from .. import hooks
from . import HANDLER_STEP
from .recorder import Recorder
from .tracing import TRANSLATOR_STEP, break_graph

_ITERATOR, _EXIT, _NULL, _UNRESTORABLE, _OTHER = "IWNUO"
_SLOT_TYPES = {"Iterator|GeneratorObject": _ITERATOR, "WithExit": _EXIT, "Null": _NULL, "WithEnter": _UNRESTORABLE}
# Between statements only loops and with blocks occupy the stack. Since 3.15 and 3.14 each has a second, null slot.
_BETWEEN_STATEMENTS = re.compile(f"([{_ITERATOR}{_EXIT}]{_NULL}?)*")
_MAX_REMAINING_ITEMS = 10_000
_HANDLER_DEPTH_CHANGE = {"PUSH_EXC_INFO": 1, "POP_EXCEPT": -1}
_ENTER_CONTEXT = (
    [("BEFORE_WITH", None)]
    if "BEFORE_WITH" in dis.opmap
    else [("COPY", 1), ("LOAD_SPECIAL", 1), ("SWAP", 2), ("SWAP", 3), ("LOAD_SPECIAL", 0), ("CALL", 0)]
)


@dataclass
class _FrameState:
    """The progress of one translator, which traces the root frame or an inlined call."""

    instruction_index: int = -1
    handler_depth: int = 0
    stop_index: int | None = None
    """The `instruction_index` of the latest instruction at which Python could have taken over."""
    stop_line: int | None = None
    recorded_lines: set[int] = field(default_factory=set)
    step_counts: collections.Counter[tuple[str, int]] = field(default_factory=collections.Counter)


def install(recorder: Recorder) -> None:
    """A disabled line runs as plain Python, and so does the rest of its function."""
    hooks.find("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step_graph_break")

    def trace_instruction(original: Callable[..., bool], translator: Any) -> bool:
        if not _is_tracing_program(translator):
            return original(translator)
        is_root, state = translator is translator.output.root_tx, _get_state(translator)
        is_disabled = not all(map(recorder.takes, _advance(translator)))
        is_requested_stop = vars(translator.speculation_log).get("gpudebug_stop") == state.instruction_index
        if is_root and (is_requested_stop or (is_disabled and state.stop_index == state.instruction_index)):
            try:
                _stop_tracing(translator)
            except Exception as error:
                # Dynamo would skip the whole frame, and the pass would be attributed to this line.
                if "RestartAnalysis" not in type(error).__name__:
                    recorder.log.write("unusable", reason=f"Dynamo cannot stop at line {state.stop_line}")
                raise
            return False
        if is_disabled:
            _stop_root_frame(translator.output.root_tx)
        return original(translator)

    def compile_subgraph(original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        output.gpudebug_finishing = True
        return original(output, *args, **kwargs)

    hooks.around("torch._dynamo.output_graph:OutputGraph.compile_subgraph", compile_subgraph)
    hooks.around(TRANSLATOR_STEP, trace_instruction)
    with contextlib.suppress(hooks.Missing):
        hooks.around("torch._dynamo.variables.iter:DictViewIterator.reconstruct", _reconstruct_dict_iterator)


def _get_state(translator: Any) -> _FrameState:
    if "gpudebug_state" not in vars(translator):
        translator.gpudebug_state = _FrameState()
    state: _FrameState = translator.gpudebug_state
    return state


def _is_tracing_program(translator: Any) -> bool:
    """On its way out Dynamo runs any generator that is returned. Those are not the program's next lines."""
    root = translator.output.root_tx
    is_returning = translator is not root and root.current_instruction.opname.startswith("RETURN")
    is_finishing = is_returning or hasattr(translator.output, "gpudebug_finishing")
    return translator.instruction_pointer is not None and not is_finishing


def _has_user_lines(translator: Any) -> bool:
    """A generator is compiled only when it is inlined, so its lines cannot be disabled separately."""
    code = translator.f_code
    return locations.is_user_file(code.co_filename) and not code.co_flags & inspect.CO_GENERATOR


def _advance(translator: Any) -> Iterator[Step]:
    """Update the frame's state for its next instruction, and yield the steps that begin there."""
    state, instruction = _get_state(translator), translator.instructions[translator.instruction_pointer]
    state.instruction_index += 1
    state.handler_depth += _HANDLER_DEPTH_CHANGE.get(instruction.opname, 0)
    line, has_user_lines = instruction.starts_line, _has_user_lines(translator)
    if not has_user_lines and translator is not translator.output.root_tx:
        return
    slots = "".join(map(_classify_slot, translator.stack))
    is_statement = line and line != translator.f_code.co_firstlineno and _BETWEEN_STATEMENTS.fullmatch(slots)
    is_call = instruction.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "KW_NAMES") and not translator.kw_names
    is_restorable = not (_UNRESTORABLE in slots or state.handler_depth or translator.active_generic_context_managers)
    if is_restorable and (is_statement or is_call) and not translator.is_tracing_resume_prologue:
        state.stop_index, state.stop_line = state.instruction_index, line or translator.lineno
        if is_statement and has_user_lines:
            state.recorded_lines.add(line)
            yield _create_step(translator, "statement")
    if instruction.opname == "POP_EXCEPT" and has_user_lines and state.stop_line:
        is_handled = translator.instructions[translator.instruction_pointer + 1].opname != "RERAISE"
        if is_handled:
            yield _create_step(translator, HANDLER_STEP)
    if instruction.opname.startswith("RETURN") and (caller := _find_inlining_caller(translator)):
        yield _create_step(caller, translator.f_code.co_name)


def _find_inlining_caller(callee: Any) -> Any:
    """Return the user frame to which inlining `callee` is attributed as a step of its own, or None.

    Without that step the callee's last line would be the location of every fault that needs the inlining,
    and of every fault in the part of the caller that is untraced along with the call.
    """
    if not (line_count := len(_get_state(callee).recorded_lines)):
        return None
    caller = callee.parent
    while caller is not None and not (_has_user_lines(caller) and _get_state(caller).stop_line):
        caller = caller.parent
    return None if caller is None or (line_count == 1 and _can_resume_after_call(caller)) else caller


def _create_step(translator: Any, label: str) -> Step:
    """Each repetition in a loop is a separate step."""
    state = _get_state(translator)
    key = label, state.stop_line or 0
    state.step_counts[key] += 1
    return Step("line", f"{label} {state.step_counts[key]}", translator.f_code.co_filename, state.stop_line)


def _classify_slot(value: Any) -> str:
    names = " ".join(base.__name__ for base in type(value).__mro__)
    slot = next((slot for pattern, slot in _SLOT_TYPES.items() if re.search(pattern, names)), _OTHER)
    if slot == _EXIT and not value.ctx.exit_on_graph_break():
        return _UNRESTORABLE
    # Exhausting a generator early would reorder its side effects. Dynamo's own, as for `enumerate`, have none.
    if _is_generator(value) and locations.is_user_file(value.get_code().co_filename):
        return _UNRESTORABLE
    return slot


def _is_generator(value: Any) -> bool:
    return "GeneratorObject" in type(value).__name__


def _can_resume_after_call(translator: Any) -> bool:
    """In a loop, a try block or a user's context manager, a graph break also untraces the code before it."""
    entry, blocks = translator.current_instruction.exn_tab_entry, translator.block_stack
    is_in_try = entry and not (blocks and entry.target is blocks[-1].target)
    is_call = translator.current_instruction.opname.startswith("CALL")
    is_latest_stop = _get_state(translator).stop_index == _get_state(translator).instruction_index
    is_plain_call = is_call and (is_latest_stop or translator.kw_names)
    return bool(is_plain_call and not (is_in_try or translator.maybe_has_backedge()))


def _stop_root_frame(root: Any) -> NoReturn:
    """Stop at the latest possible instruction. A callee then gets its own frame, and stops at the disabled step."""
    stop_index = _get_state(root).stop_index
    if stop_index is None or _can_resume_after_call(root):
        break_graph()
    # The speculation log is the only object that persists across a restart.
    root.speculation_log.gpudebug_stop = stop_index
    raise hooks.find("torch._dynamo.exc:RestartAnalysis")(restart_reason="gpudebug disabled a line")


def _stop_tracing(translator: Any) -> None:
    """Dynamo stops only with an empty stack, so the stack is saved to local variables and restored in bytecode."""
    bytecode = hooks.find("torch._dynamo.bytecode_transformation")
    translator.output.gpudebug_finishing = translator.output.gpudebug_stopping = True
    prologue, contexts, previous_slot = [], [], None
    for value in translator.stack:
        slot = _classify_slot(value)
        if slot != _NULL:
            name = translator.output.new_var("saved_slot")
            saved_value = _exhaust_iterator(translator, value) if _is_generator(value) else value
            translator.symbolic_locals[name] = value.ctx if slot == _EXIT else saved_value
            prologue.append(bytecode.create_instruction("LOAD_FAST", argval=name))
        if slot == _EXIT:
            contexts.append(value.ctx)
            prologue += [bytecode.create_instruction(op, arg=arg) for op, arg in (*_ENTER_CONTEXT, ("POP_TOP", None))]
        # A local variable cannot hold a null. LOAD_SPECIAL pushes the second slot of a with block itself.
        elif slot == _NULL and (previous_slot != _EXIT or "BEFORE_WITH" in dis.opmap):
            prologue.append(bytecode.create_instruction("PUSH_NULL"))
        previous_slot = slot
    # Dynamo would exit only those in `block_stack`, which omits a with block inside a try block.
    for context in reversed(contexts):
        context.exit(translator)
    translator.stack.clear()
    translator.block_stack.clear()
    prologue.append(bytecode.create_jump_absolute(translator.instructions[translator.instruction_pointer]))
    translator.instructions = [*translator.instructions, *prologue]
    translator.current_instruction = prologue[0]
    # After a restart the log has entries from beyond this instruction.
    del translator.speculation_log.entries[translator.speculation_log.index :]
    translator.current_speculation = translator.speculate()
    translator.step_graph_break(prologue[0])


def _exhaust_iterator(translator: Any, iterator: Any) -> Any:
    """Return a list iterator over the remaining items, which Dynamo can reconstruct."""
    errors, items = hooks.find("torch._dynamo.exc"), []
    try:
        for _ in range(_MAX_REMAINING_ITEMS):
            items.append(iterator.next_variable(translator))
        break_graph()
    except errors.ObservedUserStopIteration:
        errors.handle_observed_exception(translator)
    return hooks.find("torch._dynamo.variables.lists:ListIteratorVariable")(items)


def _reconstruct_dict_iterator(original: Callable[..., None], iterator: Any, codegen: Any) -> None:
    """Dynamo cannot reconstruct one, so at a stop it becomes an iterator over the remaining items."""
    if not hasattr(codegen.tx.output, "gpudebug_stopping"):
        return original(iterator, codegen)
    # Code generation has two passes.
    if "gpudebug_replacement" not in vars(iterator):
        iterator.gpudebug_replacement = _exhaust_iterator(codegen.tx, iterator)
    iterator.gpudebug_replacement.reconstruct(codegen)
    return None
