from tests.server.conftest import model_directory, scripted_tokens, set_model_output, tokenizer

__all__ = ["model_directory", "scripted_tokens", "set_model_output", "tokenizer"]
