"""Changed copies of GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

from outcrop.files.gguf import ModelFile

Type = gguf.GGUFValueType


def raw_bytes(file, name):
    tensor = file.tensors[name]
    raw = np.empty(tensor.nbytes, np.uint8)
    file.read_into(tensor, 0, raw)
    return raw


class Copy:
    """Change `metadata` and `tensors`, then `write`. A tensor is F32 values, or a pair of bytes and their type."""

    def __init__(self, path):
        with ModelFile(path) as file:
            self.architecture = file.architecture
            self.metadata = dict(file.metadata)
            self.tensors = {}
            for name, tensor in file.tensors.items():
                raw = raw_bytes(file, name).reshape(*tensor.shape[:-1], -1)
                kind = tensor.quant.name
                self.tensors[name] = raw.view(np.float32) if kind == "F32" else (raw, kind)

    def set(self, key, value):
        """One of the architecture's own keys. None removes it."""
        self.metadata[f"{self.architecture}.{key}"] = value

    def quantize(self, name, kind):
        self.tensors[name] = gguf.quantize(self.tensors[name], gguf.GGMLQuantizationType[kind]), kind

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        writer.kv_data[0] = {key: _typed(value) for key, value in self.metadata.items() if value is not None}
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
            data = data.view(np.int32) if kind == "I32" else data
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _typed(value):
    if isinstance(value, np.ndarray):
        return gguf.GGUFValue(value.tolist(), Type.ARRAY, Type[value.dtype.name.upper()])
    if isinstance(value, np.generic):
        return gguf.GGUFValue(value.item(), Type[value.dtype.name.upper()])
    if type(value) is int:
        return gguf.GGUFValue(value, Type.INT64 if value < 0 else Type.UINT32 if value < 1 << 32 else Type.UINT64)
    return gguf.GGUFValue(value, Type.get_type(value))
