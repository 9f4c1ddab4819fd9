"""Runs llama.cpp's converter on one JSON job per input line, answering each with null or a traceback.

It has a process of its own because the converter's `gguf` package differs from the installed one.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path

import conversion
import gguf
import torch

USUAL_NAMES = dict(gguf.TensorNameMap.block_mappings_cfg)


def convert(folder, target, outtype, merged, fused_experts, fused_qkv=False, tower=False, head=False):
    gguf.TensorNameMap.block_mappings_cfg = dict(USUAL_NAMES)  # Some architectures change this table for good.
    hparams = conversion.ModelBase.load_hparams(Path(folder), False)
    kind = gguf.LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"]
    if tower:
        architecture = conversion.get_model_architecture(hparams, conversion.ModelType.MMPROJ)
        conversion.get_model_class(architecture, mmproj=True)(Path(folder), kind, Path(target)).write()
        return
    base = conversion.get_model_class(conversion.get_model_architecture(hparams, conversion.ModelType.TEXT))
    base = getattr(base, "Ministral3Model", base)  # Mistral 3's class only wraps this one.

    class Converter(base):
        model_arch = base.model_arch
        no_mtp = base.supports_mtp_export and not head
        mtp_only = head

        def get_vocab_base_pre(self, tokenizer):
            try:
                return super().get_vocab_base_pre(tokenizer)
            except NotImplementedError:  # it knows tokenizers by hash, and the tiny one splits as Qwen2's does
                return "qwen2"

        def _set_vocab_glm(self):  # The tiny vocabulary lacks GLM's own tokens.
            self._set_vocab_gpt2()

        def tensor_force_quant(self, name, new_name, *rest):  # DeepSeek's head would get one matrix of Q8_0.
            return not new_name.endswith("eh_proj.weight") and super().tensor_force_quant(name, new_name, *rest)

        def _write_mxfp4_expert_tensor(self, layer, matrix, kind):  # The tiny DeepSeek has floats in their place.
            names = [f"layers.{layer}.ffn.experts.{i}.{matrix}.weight" for i in range(self.hparams["n_routed_experts"])]
            experts = [conversion.base.LazyTorchTensor.to_eager(self.model_tensors[name]()) for name in names]
            self.gguf_writer.add_tensor(self.format_tensor_name(kind, layer), torch.stack(experts).float().numpy())
            return names

    if not merged:
        Converter._SHARED_INPUT_MERGES = ()  # noqa: SLF001 - llama.cpp has no option for this.
    model = Converter(Path(folder), kind, Path(target), fuse_gate_up_exps=fused_experts, fuse_qkv=fused_qkv)
    # transformers renames these layers on loading, after which the converter would silently drop their indexer.
    kinds = model.hparams.get("layer_types")
    if kinds:
        model.hparams["layer_types"] = [kind.replace("indexed", "full") for kind in kinds]
    model.write()


if __name__ == "__main__":
    conversion.logger.setLevel("ERROR")
    for line in sys.stdin:
        failure = None
        try:
            with contextlib.redirect_stdout(sys.stderr), torch.inference_mode():
                convert(*json.loads(line))
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), flush=True)
