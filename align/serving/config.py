"""The server's limits. Each field is a flag of `align serve`, and its docstring is the help."""

from pydantic import NonNegativeInt, PositiveInt

from align.utils.base_config import BaseConfig


class ServerConfig(BaseConfig):
    max_body_bytes: PositiveInt = 2**20
    """the maximum size of a request body"""
    max_prompt_tokens: PositiveInt = 4096
    """the maximum prompt length"""
    max_answer_tokens: PositiveInt = 1024
    """the maximum value of a request's max_tokens"""
    max_batch: PositiveInt = 64
    """the maximum number of running completions"""
    max_queue: NonNegativeInt = 256
    """the maximum number of waiting completions"""

    @property
    def max_unfinished_requests(self) -> int:
        return self.max_batch + self.max_queue
