"""The cascade's own options: for loading, and in a session's `extra_body`."""

from typing import Annotated, Self, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from omni_duplex.core.schema import Name, Schema
from omni_duplex.core.settings import Settings
from omni_duplex.models.family import LoadOptions
from omni_duplex.models.options import ModelOptions

DEFAULT_STT = "openai/whisper-base"
DEFAULT_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TTS = "en_US-ljspeech-medium"
TEXT_FILES = ["*.json", "*.jinja", "merges.txt"]

# A server passes these to the function that renders the template, not to the template.
_RENDERING_ARGUMENTS = frozenset(
    {"chat_template", "conversation", "conversations", "messages", "tools", "documents", "self"}
    | {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"}
    | {"tokenizer_kwargs", "add_generation_prompt", "continue_final_message"}
    | {"return_assistant_tokens_mask", "sanitize_control_tokens"}
)


def llm_files(options: ModelOptions) -> list[str]:
    return TEXT_FILES + ([] if options.load_format == "dummy" else ["model*.safetensors"])


class CascadeLoadOptions(LoadOptions):
    stt: str | None
    tts: str | tuple[str, ...] | None
    llm: str | None
    llm_url: str | None
    llm_api_key: str | None = Field(repr=False)
    llm_command: tuple[str, ...] | None
    dummy_answer: str | None = None  # with random weights: what the chat model writes every time

    @property
    def speech_to_text(self) -> str:
        return self.stt or DEFAULT_STT

    @property
    def local_llm(self) -> str:
        return self.llm or DEFAULT_LLM

    @model_validator(mode="after")
    def _child_has_an_address(self) -> Self:
        if self.llm_command and not self.llm_url:
            raise ValueError("llm_command needs llm_url, the address at which it will serve")
        return self


def _template_variable(name: str) -> str:
    if name in _RENDERING_ARGUMENTS:
        raise ValueError(f"{name} is not a variable of the chat template")
    return name


_Variable: TypeAlias = Annotated[
    str, Field(pattern=r"^\w{1,64}$"), AfterValidator(_template_variable)
]


class SessionOptions(Schema):
    chat_template_kwargs: dict[_Variable, bool | int | float | Name] = Field(
        default={}, max_length=16
    )


def template_variables(settings: Settings) -> dict[str, bool | int | float | str]:
    options = settings.model_options
    return dict(options.chat_template_kwargs) if isinstance(options, SessionOptions) else {}
