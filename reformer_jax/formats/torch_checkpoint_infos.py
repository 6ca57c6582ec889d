from reformer_jax.formats.torch_checkpoint import Infos, read_infos

__all__ = ["Infos", "read_infos"]
