"""A pytest plugin: which tests share a worker, and when the slow kernel tests run.

The thorough tier runs with `--thorough`, or when the Triton sources differ from those that last
passed it. A passing run that includes all of tests/kernels records their fingerprint.
"""

import hashlib

import pytest
import torch
from needs import ROOT

KERNEL_TESTS = ROOT / "tests" / "kernels"
RECORD = KERNEL_TESTS / "fingerprint.txt"


def fingerprint(kernels=ROOT / "kernels"):
    """Of the Triton code and of the code that launches it."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(kernels).as_posix() for path in kernels.rglob("*.py")):
        if "fused" in name or name.startswith("runtime/"):
            digest.update(f"{name}\0{(kernels / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()


def is_thorough(item):
    """`interpreted` tests are slow only on a Triton path, and only without a GPU."""
    if item.get_closest_marker("compiles"):
        return True
    if not item.get_closest_marker("interpreted") or torch.cuda.is_available():
        return False
    return not {item.callspec.params.get(x) for x in ("path", "variant")} & {"torch", "stacked"}


def group_of(item):
    """A server, a browser or a fixture that a module builds once: not every worker builds it."""
    if {"server", "browser"} & {*item.fixturenames}:
        return "server"
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return item.path.stem if any(found[-1].scope == "module" for found in definitions) else None


class Tiers:
    def __init__(self, config):
        self.config, self.sources = config, fingerprint()
        recorded = RECORD.read_text().strip() if RECORD.exists() else None
        self.thorough = config.getoption("--thorough") or recorded != self.sources
        self.outcomes = set()  # of the tests that compile

    def pytest_report_header(self):
        return f"thorough kernel tests: {'on' if self.thorough else 'off (see --thorough)'}"

    @pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
    def pytest_collection_modifyitems(self, items):
        for item in items:
            if group := group_of(item):
                item.add_marker(pytest.mark.xdist_group(group))
            if not self.thorough and is_thorough(item):
                item.add_marker(pytest.mark.skip("needs a changed kernel, or --thorough"))

    def pytest_runtest_logreport(self, report):
        if "compiles" in report.keywords:
            self.outcomes.add(report.outcome)

    def pytest_sessionfinish(self, exitstatus):
        is_worker = hasattr(self.config, "workerinput")
        passed = exitstatus == pytest.ExitCode.OK and self.outcomes == {"passed"}
        if passed and not is_worker and self._ran_every_kernel_test():
            RECORD.write_text(self.sources + "\n")

    def _ran_every_kernel_test(self):
        filters = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "setuponly")
        if any(self.config.getoption(name, None) for name in filters):
            return False
        here = self.config.invocation_params.dir
        return any(KERNEL_TESTS.is_relative_to((here / arg).resolve()) for arg in self.config.args)
