"""The flags and JSON fields that scripts depend on. They may be added to, and never taken from."""

import pytest

import lora_spectra
from lora_spectra.cli import arguments
from lora_spectra.kernels.backend import BACKENDS
from lora_spectra.lora.files import DTYPES
from lora_spectra.lora.methods import METHODS
from lora_spectra.lora.names import DIALECTS

RUNNING = "-h --help --device --backend --json"
WRITING = "-o --out --dtype --force"
LIMITS = "--rank --energy --max-error --size-mb"
WEIGHTS = "--blocks --model --text-encoder"
FLAGS = {
    "inspect": "--html --force",
    "resize": f"{WRITING} {LIMITS} {WEIGHTS} --base",
    "align": f"{WRITING} --to --reference-out",
    "merge": f"{WRITING} {LIMITS} --weights --method --density --base",
    "compare": "",
    "convert": f"{WRITING} {WEIGHTS} --dialect --base",
    "extract": f"{WRITING} {LIMITS} --seed",
    "demo": "",
}

REPORT = "version command inputs backend device notes warnings layers"
WRITTEN = "output bytes dtype dialect error"
CUT = f"{WRITTEN} blocks dropped uniform"
SUMMARY = "norm stable_rank effective_rank rank_90 rank_95 rank_99"
AGREEMENT = "agreement_before agreement_after"
LIKENESS = "cosine agreement input_overlap output_overlap"
OUT = "-o out.safetensors"
# A command's own fields: at the top, of a layer, and of a block.
FIELDS = {
    "inspect a.safetensors": (
        f"{SUMMARY} dtype rank bytes blocks size_curve rank_curve suggestion",
        f"{SUMMARY} block kind singular_values dominant_channels",
        f"{SUMMARY} layer_count rank share",
    ),
    f"resize a.safetensors {OUT} --rank 2": (CUT, "norm error", "norm error"),
    f"merge a.safetensors b.safetensors {OUT}": (
        f"{CUT} method weights distance",
        "norm error",
        "norm error",
    ),
    f"align a.safetensors --to b.safetensors {OUT}": (
        f"{WRITTEN} {AGREEMENT} blocks reference_output",
        f"{AGREEMENT} error",
        AGREEMENT,
    ),
    "compare a.safetensors b.safetensors": (f"{LIKENESS} blocks pairs advice", "", LIKENESS),
    f"convert a.safetensors {OUT}": (WRITTEN, "error", None),
}


def test_the_verbs_and_their_flags():
    verbs = arguments.build_parser()._subparsers._group_actions[0].choices
    found = {verb: set(parser._option_string_actions) for verb, parser in verbs.items()}
    assert found == {verb: set(f"{RUNNING} {flags}".split()) for verb, flags in FLAGS.items()}


def test_the_choices_are_those_of_the_library():
    ours = arguments.METHODS, arguments.DIALECTS, arguments.DTYPES, arguments.BACKENDS
    assert ours == tuple(map(tuple, (METHODS, DIALECTS, DTYPES, BACKENDS)))


@pytest.mark.parametrize("command", FIELDS)
def test_the_json_fields(run, command):
    report, (top, layer, block) = run(f"{command} --json"), FIELDS[command]
    assert report.keys() == set(f"{REPORT} {top}".split())
    assert (report["version"], report["command"]) == (lora_spectra.__version__, command.split()[0])
    assert report["layers"][0].keys() == set(f"name shape rank {layer}".split())
    if block:
        assert report["blocks"][0].keys() == set(f"name {block}".split())
