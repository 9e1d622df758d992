"""Tiny real architectures, each with what its parameters are, as read from its design.

An answer is a line of patterns and a role, and the first line that matches a name decides. `out=` and
`stack=` give the axes. Where they are left out, the axes are not held to anything.
"""

from fnmatch import fnmatchcase

TEXT = {
    "vocab_size": 67, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 3,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def hf(model, config, **fields):
    def make():
        import transformers

        return getattr(transformers, model)(getattr(transformers, f"{config}Config")(**fields))

    return make


def timm(name, **fields):
    def make():
        import timm

        return timm.create_model(name, num_classes=11, **fields)

    return make


def with_lora(make, **fields):
    def wrapped():
        import peft

        return peft.get_peft_model(make(), peft.LoraConfig(r=2, **fields))

    return wrapped


def in_lightning():
    import lightning

    module = lightning.LightningModule()
    module.net = timm("test_resnet")()
    return module


def recurrent():
    from torch import nn

    return nn.ModuleDict(
        {"encoder": nn.Embedding(30, 8), "rnn": nn.LSTM(8, 12, 2), "decoder": nn.Linear(12, 30)}
    )


def torchs_transformer():
    from torch import nn

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 20, batch_first=True), 2)
    return nn.Sequential(nn.Embedding(30, 8), layers, nn.LayerNorm(8), nn.Linear(8, 5))


def autoencoder():
    from torch import nn

    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.PReLU(), nn.ConvTranspose2d(8, 6, 3),
        nn.BatchNorm2d(6), nn.Conv2d(6, 3, 1),
    )  # fmt: skip


def actor_and_critic():
    from torch import nn

    body = nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 16))
    return nn.ModuleDict({"body": body, "actor": nn.Linear(16, 4), "critic": nn.Linear(16, 1)})


def torchvision(name, **fields):
    def make():
        import torchvision

        return torchvision.models.get_model(name, num_classes=11, **fields)

    return make


WHISPER = {
    "vocab_size": 67, "d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "num_mel_bins": 5,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip
T5 = {"vocab_size": 67, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
EXPERTS = {**TEXT, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SQUARE_EXPERTS = {**EXPERTS, "num_local_experts": 4, "head_dim": 8, "intermediate_size": 16}
DEEPSEEK = {
    **EXPERTS, "moe_intermediate_size": 6, "n_routed_experts": 4, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 1, "kv_lora_rank": 4, "q_lora_rank": 6, "qk_rope_head_dim": 2,
    "qk_nope_head_dim": 4, "v_head_dim": 4,
}  # fmt: skip
QWEN = {
    **EXPERTS, "num_experts": 4, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 10,
}  # fmt: skip
WAV2VEC = {
    **TEXT, "conv_dim": (6, 6), "conv_stride": (2, 2), "conv_kernel": (3, 3),
    "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
CLIP = {"text_config": TEXT, "vision_config": {**TEXT, "image_size": 8, "patch_size": 4}}
GPT_OSS = """
        *embed_tokens* embedding
        lm_head.weight head
        *norm.weight norm
        *sinks other
        *experts*_bias bias stack=0
        *.bias bias
        *router.weight router
        *experts* matrix out=2 stack=0
        *_proj.weight matrix out=0"""

TORCH = {
    "Llama": (hf("LlamaForCausalLM", "Llama", **TEXT), """
        *embed_tokens* embedding
        lm_head.weight head out=0
        *norm.weight norm
        *_proj.weight matrix out=0"""),
    "GPT-2": (hf("GPT2LMHeadModel", "GPT2", **TEXT), """
        *wte* *wpe* embedding
        *ln_* norm
        *.bias bias
        *.weight matrix out=1"""),
    "BERT": (hf("BertForSequenceClassification", "Bert", **TEXT), """
        *LayerNorm* norm
        *_embeddings.weight embedding
        *.bias bias
        classifier.weight head
        *.weight matrix out=0"""),
    "T5": (hf("T5ForConditionalGeneration", "T5", **T5), """
        shared.weight *relative_attention_bias* embedding
        *layer_norm* norm
        lm_head.weight head
        *.weight matrix out=0"""),
    "Mixtral": (hf("MixtralForCausalLM", "Mixtral", **EXPERTS, num_local_experts=4), """
        *embed_tokens* embedding
        lm_head.weight head
        *norm.weight norm
        *.gate.weight router
        *experts* matrix out=1 stack=0
        *_proj.weight matrix out=0"""),
    "GPT-OSS": (hf("GptOssForCausalLM", "GptOss", **EXPERTS, num_local_experts=4, head_dim=8), GPT_OSS),
    "Mamba": (hf("MambaForCausalLM", "Mamba", **TEXT, state_size=4), """
        *embeddings* embedding
        *norm* norm
        *A_log *.D other
        *.bias bias
        *.weight matrix out=0"""),
    "Whisper": (hf("WhisperForConditionalGeneration", "Whisper", **WHISPER), """
        *embed_* embedding
        *layer_norm* norm
        *.bias bias
        *.weight matrix out=0"""),
    "LoRA": (with_lora(hf("LlamaForSequenceClassification", "Llama", **TEXT), task_type="SEQ_CLS"), """
        *embed_tokens* embedding
        *score* head
        *norm.weight norm
        *.weight matrix out=0"""),
    "ViT": (timm("test_vit"), """
        cls_token pos_embed patch_embed.proj.weight embedding
        *norm* norm
        *.bias bias
        *gamma norm
        head.weight head
        *.weight matrix out=0"""),
    "ResNet in Lightning": (in_lightning, """
        *fc.weight head
        *fc.bias bias
        *bn* *conv1.1.* *conv1.4.* *downsample.2.* norm
        *.weight matrix out=0"""),
    "ConvNeXt": (timm("test_convnext"), """
        *norm* stem.1.* *downsample.0.* *gamma norm
        *.bias bias
        head.fc.weight head
        *.weight matrix out=0"""),
    "EfficientNet": (timm("test_efficientnet"), """
        *bn* norm
        *.bias bias
        classifier.weight head
        *.weight matrix out=0"""),
    "Swin": (timm("swin_tiny_patch4_window7_224", embed_dim=6, depths=(2, 2), num_heads=(2, 2)), """
        *norm* norm
        *bias_table patch_embed.proj.weight embedding
        *.bias bias
        head.fc.weight head
        *.weight matrix out=0"""),
    "MobileNet": (torchvision("mobilenet_v3_small", width_mult=0.25), """
        classifier.3.weight head
        features.*.1.weight features.*.1.bias norm
        *.bias bias
        *.weight matrix out=0"""),
    "GPT-OSS with square experts": (hf("GptOssForCausalLM", "GptOss", **SQUARE_EXPERTS), GPT_OSS),
    "DeepSeek-V3": (hf("DeepseekV3ForCausalLM", "DeepseekV3", **DEEPSEEK), """
        *embed_tokens* embedding
        lm_head.weight head
        *norm.weight norm
        *mlp.gate.weight router
        *mlp.experts* matrix out=1 stack=0
        *.weight matrix out=0"""),
    "ModernBERT": (hf("ModernBertForMaskedLM", "ModernBert", **TEXT), """
        *norm* norm
        *tok_embeddings* embedding
        *bias bias
        *.weight matrix out=0"""),
    "MLP-Mixer": (timm("mixer_s32_224"), """
        *norm* norm
        *.bias bias
        stem.proj.weight embedding
        head.weight head
        *.weight matrix out=0"""),
    "DenseNet": (torchvision("densenet121"), """
        *norm* norm
        *.bias bias
        classifier.weight head
        *.weight matrix out=0"""),
    "Qwen2-MoE": (hf("Qwen2MoeForCausalLM", "Qwen2Moe", **QWEN), """
        *embed_tokens* embedding
        lm_head.weight head
        *norm.weight norm
        *.bias bias
        *mlp.gate.weight *shared_expert_gate.weight router
        *mlp.experts* matrix out=1 stack=0
        *.weight matrix out=0"""),
    "wav2vec 2.0": (hf("Wav2Vec2ForCTC", "Wav2Vec2", **WAV2VEC), """
        *layer_norm* *original0 norm
        *masked_spec_embed *pos_conv_embed*original1 embedding
        *.bias bias
        lm_head.weight head
        *.weight matrix out=0"""),
    "CLIP": (hf("CLIPModel", "CLIP", **CLIP, projection_dim=10), """
        logit_scale other
        *norm* norm
        *embedding* embedding
        *.bias bias
        *_projection.weight head
        *.weight matrix out=0"""),
    "BEiT": (timm("beit_base_patch16_224", embed_dim=24, depth=2), """
        cls_token *bias_table patch_embed.proj.weight embedding
        *norm* *gamma_? norm
        *bias bias
        head.weight head
        *.weight matrix out=0"""),
    "torchvision's ViT": (torchvision("vit_b_32", image_size=64), """
        class_token *pos_embedding conv_proj.weight embedding
        *ln* norm
        *bias bias
        heads.head.weight head
        *weight matrix out=0"""),
    "LSTM": (recurrent, """
        encoder.weight embedding
        decoder.weight head
        *bias* bias
        rnn.weight_* matrix out=0"""),
    "torch's transformer": (torchs_transformer, """
        0.weight embedding
        *norm* 2.* norm
        *bias bias
        3.weight head
        *weight matrix out=0"""),
    "autoencoder": (autoencoder, """
        1.* 4.* norm
        2.weight other
        *.bias bias
        0.weight matrix out=0
        3.weight matrix out=1
        5.weight head"""),
    "actor and critic": (actor_and_critic, """
        *.bias bias
        body.* matrix
        *.weight head"""),
}  # fmt: skip


def linen(name, **fields):
    def make():
        import flax_models

        return flax_models.parameters(getattr(flax_models, name)(**fields))

    return make


def nnx(name, **fields):
    def make():
        import flax_models
        from flax import nnx

        return nnx.state(getattr(flax_models, name)(nnx.Rngs(0), **fields), nnx.Param)

    return make


FLAX = {
    "linen's MLP": (linen("Mlp"), """
        *.bias bias
        Dense_11.kernel head out=1
        *.kernel matrix out=1"""),
    "linen's ResNet": (linen("ResNet"), """
        *BatchNorm* *bn_init* *norm_proj* norm
        *.bias bias
        Dense_0.kernel head out=1
        *.kernel matrix out=3"""),
    "linen's transformer": (linen("Transformer"), """
        *Embed* pos_embedding embedding
        *LayerNorm* norm
        *.bias bias
        *query.kernel *key.kernel *value.kernel matrix out=1,2
        *out.kernel matrix out=2
        Dense_0.kernel head out=1
        *.kernel matrix out=1"""),
    "linen's transformer under scan": (linen("Transformer", scanned=True), """
        *Embed* pos_embedding embedding
        Scan*LayerNorm* norm stack=0
        *LayerNorm* norm stack=
        Scan*.bias bias stack=0
        *.bias bias stack=
        *query.kernel *key.kernel *value.kernel matrix out=2,3 stack=0
        *out.kernel matrix out=3 stack=0
        Dense_0.kernel head out=1
        *.kernel matrix out=2 stack=0"""),
    "linen's LSTM": (linen("Recurrent"), """
        *Embed* embedding
        *.bias bias
        Dense_0.kernel head out=1
        *.kernel matrix out=1"""),
    "NNX's CNN": (nnx("Cnn"), """
        batch_norm* norm
        *.bias bias
        conv*.kernel matrix out=3
        linear1.kernel matrix out=1
        linear2.kernel head out=1"""),
    "NNX's transformer": (nnx("Decoder"), """
        embed.* embedding
        *norm* norm
        *.bias bias
        *query.kernel *key.kernel *value.kernel matrix out=1,2
        *attention.out.kernel matrix out=2
        *router.kernel router out=1
        *experts* matrix out=2 stack=0
        logits.kernel head out=1"""),
}  # fmt: skip


def wrong_in(layout, answers):
    """Each parameter whose role or axes are not the answer's."""
    lines, wrong = [line.split() for line in answers.strip().splitlines()], {}
    for name, parameter in layout.items():
        words = next((x for x in lines if any(fnmatchcase(name, y) for y in x)), ["no answer"])
        role = [x for x in words if "=" not in x][-1]
        axes = dict(x.split("=") for x in words if "=" in x)
        if "out" in axes:
            axes.setdefault("stack", "")
        found = {"out": parameter.axes.outputs, "stack": parameter.axes.stacked}
        if parameter.role != role or any(",".join(map(str, found[x])) != axes[x] for x in axes):
            wrong[name] = f"{parameter.shape} is {parameter.role} {found}, not {role} {axes}"
    return wrong
