"""The command line spells out its choices, so that `--help` needs no torch."""

from lora_spectra.cli import bake, flags, merge
from lora_spectra.kernels.backend import BACKENDS
from lora_spectra.lora.files.checkpoints.formats import TARGETS
from lora_spectra.lora.operations.merge.methods import METHODS
from lora_spectra.lora.runtime.dtypes import DTYPES


def test_the_choices_of_the_command_line_are_those_of_the_library():
    ours = merge.METHODS, flags.DTYPES, flags.BACKENDS, bake.QUANTISED
    assert ours == tuple(map(tuple, (METHODS, DTYPES, BACKENDS, TARGETS)))
