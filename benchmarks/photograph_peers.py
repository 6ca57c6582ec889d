"""The peers of `benchmarks.photographs`, in Transformers' PyTorch. Needs the benchmark extra.

python -m benchmarks.photograph_peers PHOTO... --out RESULTS.json [--no-tiles]      SmolVLM's captions
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image, ImageOps

from benchmarks import common

_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PROMPT, _MOST_TOKENS = "Describe this photograph in one short sentence.", 40
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NETWORKS: dict[str, Callable[[], Any]] = {
    "detr": lambda: hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    ),
    "owl-vit": lambda: hf.OwlViTForObjectDetection(hf.OwlViTConfig()),
    "siglip": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(vision_use_head=False)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(hidden_size=384, num_attention_heads=6)),
}


def network(name: str, dtype: str, height: int, width: int) -> Callable[[], Any]:
    """One image through the same layers as ours. The weights are random, which changes no time."""
    where = {"device": _DEVICE, "dtype": torch.float32 if dtype == "int8" else getattr(torch, dtype)}
    model, pixels = _NETWORKS[name]().to(**where).eval(), torch.rand(1, 3, height, width).to(**where)
    if dtype == "int8":  # What PyTorch can do without calibration. It leaves convolutions in float32.
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})

    @torch.inference_mode()
    def run() -> Any:
        if name != "owl-vit":
            return model(pixels)[0].cpu()
        # As ours, without the text tower.
        cells = model.image_embedder(pixels, interpolate_pos_encoding=True)[0]
        boxes = model.box_predictor(cells.flatten(1, 2), cells, interpolate_pos_encoding=True)
        return boxes.cpu(), model.class_head.dense0(cells).cpu()

    return run


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--no-tiles", action="store_true", help="read one small copy, and not up to 17 tiles")
    args = parser.parse_args()
    processor = hf.AutoProcessor.from_pretrained(_SMOLVLM, do_image_splitting=not args.no_tiles)
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = hf.AutoModelForImageTextToText.from_pretrained(_SMOLVLM, dtype=dtype).to(_DEVICE)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROMPT}]}
    prompt, results = processor.apply_chat_template([message], add_generation_prompt=True), []
    for photo in args.photos:
        image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        inputs = processor(text=prompt, images=[image], return_tensors="pt").to(_DEVICE)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=_MOST_TOKENS)
        caption = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        results.append({"image_id": photo.name, "caption": caption.strip()})
    args.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
