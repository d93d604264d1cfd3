"""Triton, torch's tracers and ONNX Runtime, as they behave with tensors on a GPU."""

import ctypes
import functools
import importlib.util

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .machine import card_of, machine, unwatched
from .tensors import Calls, tensors_in


def adapt(patch):
    _adapt_triton(patch)
    _adapt_torch(patch)
    if importlib.util.find_spec("onnxruntime"):
        _adapt_onnx_runtime(patch)


def _adapt_triton(patch):
    from triton.runtime import interpreter, jit

    from .interpreter import hasten

    def launch(run, kernel, *arguments, grid, **options):
        name = kernel.fn.__name__
        if {card_of(tensor) for tensor in tensors_in(arguments)} != {machine.current}:
            raise ValueError(f"{name}: a pointer argument cannot be accessed from Triton on cuda:{machine.current}")
        if max(grid[1:], default=0) > 65_535:
            raise RuntimeError(f"{name}: the grid {grid} is too large")

        if options["warmup"]:
            return run(kernel, *arguments, grid=grid, **options)

        def work():
            machine.counts[name] += 1
            with unwatched(), np.errstate(all="ignore"):
                run(kernel, *arguments, grid=grid, **options)

        return machine.enqueue(machine.current, work)

    for kind in (interpreter.InterpretedFunction, jit.JITFunction):
        patch.setattr(
            kind, "run", functools.partialmethod(lambda kernel, run, *a, **k: launch(run, kernel, *a, **k), kind.run)
        )
    hasten(patch)
    # The tensors are on the host already, and the interpreter's copying would keep them alive in a cycle.
    patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, arguments, named: (arguments, named))
    patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    patch.setattr(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))


def _with_devices(program, device):
    for node in program.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: device, (node.args, dict(node.kwargs)))
    program.graph_module.recompile()
    return program


def _adapt_torch(patch):
    """Tracers run on the CPU, and their graphs are then given the device that they would have recorded."""
    export, decompose = torch.export.export, torch.export.ExportedProgram.run_decompositions
    to_onnx, autocast = torch.onnx.export, torch.autocast.__init__

    def traced(trace, example):
        with unwatched():
            program = trace()
        program.stand_in_example = example
        return _with_devices(program, example.device)

    def on_cpu(program, function):
        try:
            with unwatched():
                return function(_with_devices(program, torch.device("cpu")))
        finally:
            _with_devices(program, program.stand_in_example.device)

    def exported(model, examples, **options):
        return traced(lambda: export(model, examples, **options), examples[0])

    def decomposed(program, *tables):
        if not hasattr(program, "stand_in_example"):
            return decompose(program, *tables)
        rewritten = on_cpu(program, lambda plain: decompose(plain, *tables))
        return traced(lambda: rewritten, program.stand_in_example)

    def exported_to_onnx(model, *arguments, **options):
        if hasattr(model, "stand_in_example"):
            return on_cpu(model, lambda plain: to_onnx(plain, *arguments, **options))
        with unwatched():
            return to_onnx(model, *arguments, **options)

    def own_backward(context, *gradients, backward=torch.autograd.function.BackwardCFunction.apply):
        with Calls():  # which `torch.autograd.grad` has left
            return backward(context, *gradients)

    patch.setattr(torch.autograd.function.BackwardCFunction, "apply", own_backward)
    patch.setattr(torch.export, "export", exported)
    patch.setattr(torch.export.ExportedProgram, "run_decompositions", decomposed)
    patch.setattr(torch.onnx, "export", exported_to_onnx)
    patch.setattr(torch.cuda._real, "is_current_stream_capturing", lambda: bool(machine.capture))  # Adam asks
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(torch.autocast, "__init__", lambda scope, device_type, *a, **k: autocast(scope, "cpu", *a, **k))


def _adapt_onnx_runtime(patch):
    """A CUDA provider in the worst case: the first node is on the CPU, so binding an input copies it."""
    import onnxruntime

    provider, binding = "CUDAExecutionProvider", onnxruntime.IOBinding
    bind_input, bind_output = binding.bind_input, binding.bind_output

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options=None, providers=(), **more):
            self.names = [entry if isinstance(entry, str) else entry[0] for entry in providers]
            super().__init__(path, options, ["CPUExecutionProvider"], **more)

        def get_providers(self):
            return self.names

    def copy_input(bound, name, kind, index, dtype, shape, address):
        if kind == "cuda":
            machine.wait("a copy between the host and a device")
            bound.copy = np.frombuffer(ctypes.string_at(address, np.prod(shape) * dtype().itemsize), dtype)
            address = bound.copy.ctypes.data
        bind_input(bound, name, "cpu", 0, dtype, shape, address)

    patch.setattr(onnxruntime, "get_available_providers", lambda: [provider, "CPUExecutionProvider"])
    patch.setattr(onnxruntime, "InferenceSession", Session)
    patch.setattr(binding, "bind_input", copy_input)
    patch.setattr(binding, "bind_output", lambda bound, name, _, __, *rest: bind_output(bound, name, "cpu", 0, *rest))
