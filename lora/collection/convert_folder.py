"""Converting every LoRA of a folder, to another folder or in place.

A LoRA that a result replaces goes to `.originals`, so `restore` undoes the job.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..core.errors import LoraError
from ..core.notes import first_few, note, warning
from ..core.reports import Json, build_report
from ..files.loaders import LOADERS
from ..files.outputs import EXTENSION, SAFETENSORS_SUFFIXES, OutputFiles, OutputPlan
from ..files.peft_folder import CONFIG, WEIGHTS
from ..files.transaction import copy_files
from .folder_jobs import Failures, Listener, check_output_folder, mirrored
from .members import Member, members, sidecars
from .originals import Originals, check_discarding


@dataclass(frozen=True)
class FolderConversion:
    folder: Path
    out: Path
    convert: Callable[[Path, OutputFiles], Json]  # It writes one result, and returns its report.
    is_done: Callable[[Path], bool]  # whether a LoRA needs no conversion
    loader: str | None
    force: bool
    discard_originals: bool

    def run(self, tell: Listener) -> Json:
        """Does the job and returns its report. `tell` gets each file's report at once."""
        check_output_folder(self.out, EXTENSION)
        in_place, failed = self.out.is_dir() and self.out.samefile(self.folder), Failures(tell)
        if self.discard_originals and not in_place:
            raise LoraError("originals can be discarded only if the output is the folder itself")
        if in_place and self.loader == "peft":
            raise LoraError("PEFT folders cannot replace the files: give another folder")
        if in_place and not self.force:
            raise LoraError("the output is the input folder", file=str(self.folder), code="exists")
        return self._in_place(failed, tell) if in_place else self._to_other_folder(failed, tell)

    def _in_place(self, failed: Failures, tell: Listener) -> Json:
        files, done, linked = [], [], []
        with Originals(self.folder, failed) as originals:
            paths = members(self.folder)
            outputs, suffixes = OutputPlan(force=False, inputs=paths), self._suffixes()
            targets = {os.path.realpath(path) for path in paths if path.is_symlink()}
            for path in paths:
                with failed.of(path):
                    lora, result = Member.at(path), path
                    if path.is_dir() or path.suffix.lower() not in suffixes:
                        result = mirrored(path, self.folder, self.folder, EXTENSION)
                    is_needed = result != path and os.path.realpath(path) in targets
                    if self.is_done(path):
                        done.append(str(path))
                    elif is_needed or lora.is_behind_link(self.folder):
                        linked.append(str(path))
                    else:
                        if result != path:
                            outputs.add_lora(OutputFiles(result))
                        files.append(self._replace(path, lora, result, originals))
                        tell(files[-1])
            size = originals.size()
        notes = [note("already_loads", f"These load already: {first_few(done)}.")] if done else []
        if linked:
            text = f"Left as they are because of links: {first_few(linked)}."
            notes.append(warning("links_left", text))
        report = build_report("convert", [self.folder.name], notes)
        return {**report, "files": files, "failed": [*failed], "originals_bytes": size}

    def _replace(self, path: Path, old: Member, result: Path, originals: Originals) -> Json:
        """Converts the LoRA at `path`. Only then does `old` go, and the result get its name."""
        content, new_result = old.hashes()[1], originals.new_result_path()
        report = self.convert(path, OutputFiles(new_result))
        original = originals.replace(old, content, new_result, result, report["error"], "convert")
        if self.discard_originals:
            check_discarding({str(result): report["error"]})
            original.discard()
        return {**report, "output": str(result)}

    def _to_other_folder(self, failed: Failures, tell: Listener) -> Json:
        paths, files = members(self.folder, self.out), []
        outputs = OutputPlan(self.force, [*paths, *sidecars(paths)])
        with ExitStack() as resources:
            originals = cache(lambda: resources.enter_context(Originals(self.out, failed)))
            # If two LoRAs would get one name, it goes to the one that has that name already.
            for path in sorted(paths, key=lambda path: path.suffix != EXTENSION):
                with failed.of(path):
                    files.append(self._write(path, outputs.add_lora(self._target(path)), originals))
                    tell(files[-1])
            size = originals().size() if originals.cache_info().currsize else 0
        for sidecar in sidecars(paths):
            with failed.of(sidecar):
                if not os.path.lexists(copy := mirrored(sidecar, self.folder, self.out)):
                    copy_files({copy: sidecar}, False)
        report = build_report("convert", [self.folder.name])
        return {**report, "files": files, "failed": [*failed], "originals_bytes": size}

    def _write(self, path: Path, target: OutputFiles, originals: Callable[[], Originals]) -> Json:
        if not target.weights.is_file() or target.weights.is_symlink():
            return self.convert(path, target)
        if (old := Member.at(target.path)).is_behind_link(self.out):
            raise LoraError(f"its result would replace {old.path}, which lies behind a link")
        if not target.config:
            return self._replace(path, old, target.weights, originals())
        originals().set_aside(old, old.hashes()[1])
        return self.convert(path, target)

    def _target(self, path: Path) -> OutputFiles:
        result = mirrored(path, self.folder, self.out, EXTENSION)
        if self.loader != "peft":
            return OutputFiles(result)
        folder = result.with_suffix("")
        return OutputFiles(folder / f"{WEIGHTS}{EXTENSION}", folder / CONFIG)

    def _suffixes(self) -> tuple[str, ...]:
        """A result keeps its name if it can, because workflows refer to that."""
        opened = LOADERS[self.loader].OPENS.safetensors if self.loader else None
        return tuple(opened or SAFETENSORS_SUFFIXES)
