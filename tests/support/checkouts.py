"""The project as someone else would get it."""

import shutil
import subprocess

from needs import ROOT, missing


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


def repository(folder):
    """A new git repository in `folder`, holding the working tree."""
    if not (ROOT / ".git").exists():
        missing("a git checkout")
    for name in git(ROOT, "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "The working tree")
    return folder
