from rlkernel.policy import PolicyConfig
from rlkernel.types import Prompt
from tests.fake_openai import INPUT_USD_PER_MTOK, OUTPUT_USD_PER_MTOK

PRICES = {"input_usd_per_mtok": INPUT_USD_PER_MTOK, "output_usd_per_mtok": OUTPUT_USD_PER_MTOK}


def prompt(id_="p", text=None, purpose="kernel"):
    return Prompt(id_, purpose, [{"role": "user", "content": text or id_}])


def api_config(server, **keys):
    return PolicyConfig(**{"name": "openai", "base_url": server.url, "model": "m", "backoff_s": 0} | PRICES | keys)
