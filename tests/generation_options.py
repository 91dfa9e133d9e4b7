"""These helpers build the options of generation and of a server from config keys, with the config's defaults."""

from dataclasses import fields

from winnow.evaluate.options import GenerationOptions
from winnow.inference.server import ServerOptions

import tiny


def generation_options(**config):
    settings = tiny.settings(**config)
    return GenerationOptions(**{field.name: getattr(settings, field.name) for field in fields(GenerationOptions)})


def server_options(**config):
    settings = tiny.settings(**config)
    return ServerOptions(
        settings.server_command, settings.server_requests, settings.server_timeout, settings.trust_remote_code
    )
