import json

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import archlab
from helpers import shaken

IDS = torch.arange(24).view(2, 12)


def saved(folder, shard="1GB", **config):
    shape = {"vocab_size": 40, "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 12}
    theirs = shaken(GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0, **config))).eval()
    theirs.save_pretrained(folder, max_shard_size=shard)
    return theirs


@pytest.mark.parametrize(
    "config",
    [{}, {"shard": "8KB"}, {"n_inner": 24, "activation_function": "relu", "tie_word_embeddings": False}],
)
def test_logits_equal_transformers(tmp_path, config):
    theirs = saved(tmp_path / "mon modèle", **config)
    ours = archlab.load_pretrained(tmp_path / "mon modèle")
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def test_an_older_checkpoint_and_a_swapped_kernel(tmp_path):
    theirs = saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    config = tmp_path / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    exact, rough = (archlab.load_pretrained(tmp_path, attention="favor", local_window=w) for w in (12, 0))
    torch.testing.assert_close(exact(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(rough(IDS), exact(IDS), atol=1e-2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "llama"}, "only 'gpt2'"),
        ({"n_layer": 3}, "lack h.2"),
        ({"n_layer": 1}, "beyond the n_layer=1"),
        ({"n_embd": 32}, "does not have the shape"),
        ({"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, change, cause):
    saved(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(archlab.ArchlabError, match=cause):
        archlab.load_pretrained(tmp_path)


def test_damaged_or_missing_files(tmp_path):
    saved(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    for name, cause in {
        tmp_path: "not a whole file",
        weights: "is a file",
        tmp_path / "no": "no folder",
    }.items():
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_pretrained(name)


def test_no_stored_tensor_is_dropped_in_silence(tmp_path, recwarn):
    theirs, config = saved(tmp_path, tie_word_embeddings=False), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    (tmp_path / "model.safetensors").unlink()
    stored = theirs.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 12, 12).tril(), "score": torch.ones(2)}
    torch.save(stored, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(archlab.load_pretrained(tmp_path)(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)
    head, rest = (str(x.message) for x in recwarn if x.category is archlab.ArchlabWarning)
    assert "lm_head.weight of its own" in head and rest.endswith("left out: score")
    for name, more in (("h.1.attn.bias", torch.ones(1, 1, 12, 12)), ("lm_head.bias", torch.ones(40))):
        torch.save(stored | {name: more}, tmp_path / "pytorch_model.bin")
        with pytest.raises(archlab.ArchlabError, match=f"no place for {name}"):
            archlab.load_pretrained(tmp_path)
