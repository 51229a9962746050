"""Reading the files of `torch.distributed.checkpoint` without running code from them."""

import pickle
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from covey.errors import InputError, brief, first_line

_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}
_PATHS = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}  # of the folder, which nothing reads


class SafeReader(FileSystemReader):
    """torch's reader unpickles `.metadata`, and any entry that is not a tensor. This one takes only tensors."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        file = Path(self.path, ".metadata")
        try:
            with file.open("rb") as stream:
                metadata: Metadata = _Unpickler(stream).load()
            _check(metadata)
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise InputError(f"{file} is not as covey writes it, and was not loaded: {first_line(error)}") from None
        return metadata


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in _PATHS:
            return _PATHS[name]
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it calls for {brief(f'{module}.{name}')}.")
        return super().find_class(module, name)


def _check(metadata: Metadata) -> None:
    if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
        raise ValueError("it lists something other than tensors.")
    for place in metadata.storage_data.values():
        if Path(place.relative_path).name != place.relative_path or place.transform_descriptors:
            raise ValueError("it points outside its folder, or names an extension of torch's.")
