"""Triton's interpreter, which runs kernels on a CPU, spared two costs that change no result."""

from dataclasses import replace


def speed_up():
    from triton.runtime import interpreter

    # Each 32-bit sum is done again in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # A launch patches `triton.language`, and each function that it calls searches it once more.
    # Here only the first call from each module does.
    call, launch = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__
    patched = set()

    def quick_call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def fresh_launch(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = quick_call
    interpreter.GridExecutor.__call__ = fresh_launch
