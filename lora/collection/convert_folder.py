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
from ..core.notes import first_few, note
from ..core.reports import Json, build_report
from ..files.loaders import LOADERS
from ..files.outputs import EXTENSION, SAFETENSORS_SUFFIXES, OutputFiles, OutputPlan
from ..files.peft_folder import CONFIG, WEIGHTS
from ..files.transaction import copy_files
from .folder_jobs import Failures, Listener, check_destination, is_in_place, mirrored
from .members import Member, held_by_links, link_warnings, members, name_in_place, sidecars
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
    strips_training: bool  # Then no sidecars are copied, since they may hold prompts and paths.

    def run(self, tell: Listener) -> Json:
        """Does the job and returns its report. `tell` gets each file's report at once."""
        force, discard = self.force, self.discard_originals
        check_destination(self.folder, self.out, force=force, discard_originals=discard)
        in_place, failed = is_in_place(self.folder, self.out), Failures(tell)
        if in_place and self.loader == "peft":
            raise LoraError("PEFT folders cannot replace the files: give another folder")
        return self._in_place(failed, tell) if in_place else self._to_other_folder(failed, tell)

    def _in_place(self, failed: Failures, tell: Listener) -> Json:
        files, done, linked = [], [], []
        opened = LOADERS[self.loader].OPENS.safetensors if self.loader else None
        suffixes = opened or SAFETENSORS_SUFFIXES
        with Originals(self.folder, failed) as originals:
            paths = members(self.folder)
            outputs = OutputPlan(force=False, inputs=paths)
            held = held_by_links(paths, self.folder, suffixes)
            for path in paths:
                with failed.of(path):
                    lora = Member.at(path)
                    if self.is_done(path):
                        done.append(str(path))
                    elif path in held:
                        linked.append(path)
                    else:
                        if (result := name_in_place(path, suffixes)) != path:
                            outputs.add_lora(OutputFiles(result))
                        files.append(self._replace(path, lora, result, originals))
                        tell(files[-1])
            size = originals.size()
        notes = [note("already_loads", f"These load already: {first_few(done)}.")] if done else []
        notes += link_warnings(linked)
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
        for sidecar in () if self.strips_training else sidecars(paths):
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
