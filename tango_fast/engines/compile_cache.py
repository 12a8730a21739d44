"""vLLM's compile cache, shared by every host and container that sees the same folder.

vLLM writes parts of it in place, so engines that start together would read each other's half-written files. Each engine
therefore gets a private folder on the node's disk, with links to the shared files that are self-contained. vLLM
replaces a stale file by a rename, which replaces only the link. New files are shared by a rename too, so no lock is
needed, and a writer that is killed leaves nothing that will be read.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from tango_fast.errors import warn
from tango_fast.runtime.files import move_into_place, node_folder

_STANDALONE = (
    # The first wildcard is vLLM's hash of the model, the settings, the GPU and the torch version.
    "torch_compile_cache/torch_aot_compile/*/rank_*/model",
    "modelinfos/*.json",  # Without these, vLLM starts another process to inspect the model's class.
)


class CompileCache:
    """One engine's private cache folder, which starts with links to the files in the shared cache."""

    def __init__(self) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "vllm"
        self._shared = Path(os.environ.get("VLLM_CACHE_ROOT") or default).expanduser().absolute()
        self.folder = Path(tempfile.mkdtemp(prefix="vllm-", dir=node_folder()))
        for file in _standalone_files(self._shared):
            link = self.folder / file.relative_to(self._shared)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)

    def share(self) -> None:
        """Copy new files to the shared cache. Call this once the engine has started, and so has finished compiling."""
        try:
            for file in _standalone_files(self.folder):
                if not file.is_symlink():
                    _copy_atomically(file, self._shared / file.relative_to(self.folder))
        except OSError as error:
            warn("the next start will compile again (%s): set VLLM_CACHE_ROOT to a writable folder", error)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _standalone_files(root: Path) -> Iterator[Path]:
    for pattern in _STANDALONE:
        yield from root.glob(pattern)


def _copy_atomically(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Containers can have the same process id and host name, so the name is random.
    partial = target.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        shutil.copyfile(file, partial)
        move_into_place(partial, target)
    finally:
        partial.unlink(missing_ok=True)
