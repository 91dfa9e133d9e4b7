"""Give options with the config's defaults, and a model that says what it is told to."""

from dataclasses import fields

import torch

from winnow.evaluate.code.benchmarks import GenerationOptions
from winnow.evaluate.inference.load import load_model
from winnow.evaluate.servers.client import ServerOptions
from winnow.model.checkpoint.weights import Weights

import tiny


def generation_options(**config):
    settings = tiny.settings(**config)
    return GenerationOptions(**{field.name: getattr(settings, field.name) for field in fields(GenerationOptions)})


def scripted(checkpoint, says):
    """Return a model whose forward passes choose the tokens of `says`, one each."""
    script = iter(tiny.tokenizer().encode(says, add_special_tokens=False))
    model = load_model(Weights(checkpoint("granite")), tiny.compute())
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(script)), 1e9))
    return model


def server_options(**config):
    settings = tiny.settings(**config)
    return ServerOptions(
        settings.server_command, settings.server_requests, settings.server_timeout, settings.trust_remote_code
    )
