"""The same architecture in timm, torchvision and transformers."""

from functools import partial

import transformers
from timm.models.swin_transformer import SwinTransformer as TimmV1
from timm.models.swin_transformer_v2 import SwinTransformerV2 as TimmV2
from torchvision.models import swin_transformer as torchvision_swin


def timm_model(arch):
    names = ("patch_size", "in_chans", "num_classes", "embed_dim", "depths", "num_heads")
    options = {
        name: getattr(arch, name) for name in (*names, "window_size", "mlp_ratio", "qkv_bias")
    }
    if arch.version == 1:
        return TimmV1(arch.img_size, **options).eval()
    windows = arch.pretrained_window_sizes or (0,) * len(arch.depths)
    return TimmV2(arch.img_size, **options, pretrained_window_sizes=windows).eval()


def torchvision_model(arch):
    build = torchvision_swin.SwinTransformer
    if arch.version == 2:
        parts = torchvision_swin.SwinTransformerBlockV2, torchvision_swin.PatchMergingV2
        build = partial(build, block=parts[0], downsample_layer=parts[1])
    shape = (
        [arch.patch_size] * 2,
        arch.embed_dim,
        arch.depths,
        arch.num_heads,
        [arch.window_size] * 2,
    )
    return build(*shape, arch.mlp_ratio, num_classes=arch.num_classes).eval()


def hf_model(arch, names=None):
    family = "Swinv2" if arch.version == 2 else "Swin"
    config = getattr(transformers, f"{family}Config")(
        image_size=arch.img_size[0],
        embed_dim=arch.embed_dim,
        depths=list(arch.depths),
        num_heads=list(arch.num_heads),
        window_size=arch.window_size,
        **({"id2label": dict(enumerate(names))} if names else {"num_labels": arch.num_classes}),
    )
    return getattr(transformers, f"{family}ForImageClassification")(config).eval()


BUILDERS = {"timm": timm_model, "torchvision": torchvision_model, "hf": hf_model}


def logits_of(model, images):
    out = model(images)
    return getattr(out, "logits", out)
