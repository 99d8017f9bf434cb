"""Hashes every blob in a data folder that no server is using."""

from dataclasses import dataclass, field
from pathlib import Path

from ...common.data_dir import locked
from ...common.errors import Damaged, SetupError
from ...common.limits import GIB
from ...common.text import clip
from ..digests import Digest
from .catalog.interface import pages_by_use
from .stores.disk import CATALOG_FILE_NAME, open_disk_store


@dataclass(slots=True)
class Report:
    blobs: int = 0
    size: int = 0
    damaged: list[Digest] = field(default_factory=list)


def _stores(data_dir: Path) -> list[Path]:
    """Returns the folders of the embedded store and of the S3 cache, if they exist."""
    try:
        folders = [f for f in (data_dir / "blobs", data_dir / "blobs/cache") if (f / CATALOG_FILE_NAME).exists()]
    except OSError as error:
        raise SetupError(f"cannot use {data_dir}: {error.strerror}") from None
    if not folders:
        raise SetupError(f"there is no blob store in {data_dir}: give the server's --data-dir")
    return folders


async def verify_data_dir(data_dir: Path) -> Report:
    """Drops what is damaged, and leaves the order of use as it is."""
    report, folders = Report(), _stores(data_dir)
    with locked(data_dir):
        for folder in folders:
            async with open_disk_store(folder, max_bytes=GIB, fsync=True) as store:
                if faults := await store.catalog.faults():
                    raise Damaged(
                        f"the index in {folder} is damaged ({clip(faults[0])}): restore that folder or remove it"
                    )
                async for page in pages_by_use(store.catalog):
                    report.blobs += len(page)
                    report.size += sum(entry.digest.size for entry in page)
                    report.damaged += await store.check([entry.digest for entry in page])
    return report
