"""Everything an operator chooses, from flags, the environment and a deploy file, in that order."""

import difflib
import ipaddress
import os
import shlex
from collections.abc import Hashable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints.api_keys import read_api_keys
from omni_duplex.entrypoints.ice_options import IceOptions, read_ice_servers
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.models.options import ModelOptions

FILE_VERSION = "1"
_ENVIRONMENT = {"api_key": "OMNI_DUPLEX_API_KEY", "llm_api_key": "OMNI_DUPLEX_LLM_API_KEY"}
_VLLM_OMNI_KEYS = frozenset({"stages", "stage_args", "base_config", "pipeline", "duplex_session"})
_LIMIT_NAMES = [field.name for field in fields(Limits)]
_MODEL_NAMES = {field.name for field in fields(ModelOptions)}


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _origins(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _keys(value: object) -> object:
    """One key is a string, however it was given."""
    if isinstance(value, str) and "\n" in value:
        value = [line.strip() for line in value.splitlines() if line.strip()]
    if value is None:
        return None
    read_api_keys(value)
    given = tuple(value) if isinstance(value, list | tuple) else (value,)
    return given[0] if len(given) == 1 and isinstance(given[0], str) else given


def _not_empty(path: object) -> object:
    if path == "":  # which would be the working directory
        raise ValueError("Input should be a folder's path")
    return path


def _models(value: object) -> object:
    """One model is a string, however it was given."""
    if value is None:
        return None
    given = value if isinstance(value, list | tuple) else [value]
    names = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in given)
    if not (names and all(name and isinstance(name, str) for name in names)):
        raise ValueError("Input should be a model's name, or a list of them")
    return names if len(names) > 1 else names[0]


class Deployment(BaseModel):
    """Each field is a key of the deploy file and, with dashes, a flag of `serve`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_min_length=1)

    model: str = Field(
        ModelOptions.model, description="cascade, a Piper voice, or a model's hub id or folder"
    )
    revision: str | None = Field(None, description="the model's branch, tag or commit on the hub")
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on; 0 takes a free one")
    api_key: Annotated[str | tuple[Any, ...] | None, BeforeValidator(_keys)] = Field(
        None,
        repr=False,
        description="key for every /v1 route, or name=NAME,key=KEY,max_sessions=N; repeat it, "
        f"or set {_ENVIRONMENT['api_key']} with one on each line",
    )
    allowed_origins: Annotated[tuple[str, ...], BeforeValidator(_origins)] = Field(
        (), description="other sites whose pages may call the server, comma-separated, or *"
    )
    ice_server: Annotated[tuple[str, ...], BeforeValidator(_listed)] = Field(
        (), repr=False, description="WebRTC: stun:HOST or turn:USER:PASSWORD@HOST; can be repeated"
    )
    public_address: str | None = Field(
        None, description="WebRTC: an IP address from which a NAT forwards UDP to this machine"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="how much to log"
    )
    log_format: Literal["text", "json"] = Field("text", description="json: an object on each line")

    platform: str | None = Field(None, description="cpu, cuda, npu or a plugin; else detected")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        ModelOptions.dtype, description="number format of the weights"
    )
    quantization: Literal["none", "fp8"] = Field(
        ModelOptions.quantization, description="fp8 halves the language model's weights; lossy"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        ModelOptions.kv_cache_dtype, description="fp8 halves the attention caches; lossy"
    )
    turn_model: str | None = Field(
        None, description="Smart Turn for semantic_vad: pipecat-ai/smart-turn-v3, or an ONNX file"
    )
    load_format: Literal["auto", "dummy"] = Field(
        ModelOptions.load_format, description="dummy makes random weights from a config alone"
    )
    max_sessions: int | None = Field(None, ge=1, description="realtime sessions at once")
    max_context: int | None = Field(None, ge=1, description="language-model positions per session")
    memory_fraction: float | None = Field(
        None, gt=0, le=1, description="share of free device memory that caches may take"
    )
    host_cache: bool = Field(
        ModelOptions.host_cache, description="MiniCPM-o: keep idle caches in pinned host memory"
    )
    graphs: bool | None = Field(None, description="capture device graphs")
    max_pending_input_s: float = Field(
        ModelOptions.max_pending_input_s, gt=0, description="audio sent ahead of the model"
    )
    max_image_pixels: int = Field(
        ModelOptions.max_image_pixels, ge=1, description="pixels of one camera frame"
    )

    llm: str | None = Field(None, description="cascade: language model, by hub id or folder")
    llm_url: str | None = Field(None, description="cascade: an OpenAI-compatible server instead")
    llm_api_key: str | None = Field(
        None, repr=False, description=f"key for --llm-url, or set {_ENVIRONMENT['llm_api_key']}"
    )
    llm_command: Annotated[tuple[str, ...] | None, BeforeValidator(_words)] = Field(
        None, description="cascade: a command to start and supervise, which serves --llm-url"
    )
    stt: str | None = Field(None, description="speech-to-text model, such as a Whisper")
    tts: Annotated[str | tuple[str, ...] | None, BeforeValidator(_models)] = Field(
        None, description="text-to-speech model or Piper voice; repeat it, the default first"
    )
    voice_memory_mb: int = Field(
        ModelOptions.voice_memory_mb, ge=1, description="memory for voices that load on first use"
    )
    voices_dir: Annotated[Path | None, BeforeValidator(_not_empty)] = Field(
        None, description="folder that keeps uploaded voices; replicas may share it"
    )
    family_options: dict[str, Any] = Field(
        {}, repr=False, description="an option of the model's own family; can be repeated"
    )

    limits: Limits = Limits()

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        for origin in origins:
            if origin != "*" and "://" not in origin:
                raise ValueError(f"{origin!r} needs its scheme, as in https://{origin}")
        return tuple(origin.lower().rstrip("/") for origin in origins)

    @field_validator("ice_server")
    @classmethod
    def _as_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        read_ice_servers(urls)
        return urls

    @field_validator("public_address")
    @classmethod
    def _as_an_ip_address(cls, address: str | None) -> str | None:
        return address and str(ipaddress.ip_address(address))

    @field_validator("family_options")
    @classmethod
    def _without_flags(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in _MODEL_NAMES.intersection(options):
            raise ValueError(f"{name} has a flag and a key of its own; use that")
        return options

    @field_validator("limits")
    @classmethod
    def _positive(cls, limits: Limits) -> Limits:
        for name, value in vars(limits).items():
            if value < 0 or (value == 0 and name not in ("resume_grace_s", "drain_timeout_s")):
                raise ValueError(f"{name} must be above 0")
        return limits

    def ice_options(self, host: str) -> IceOptions:
        return IceOptions(host, read_ice_servers(self.ice_server), self.public_address)

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(**{name: value for name, value in self if name in _MODEL_NAMES})


def load_deployment(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Deployment:
    """`flags` are those that were given, with limits among them under their own names."""
    flags = flags or {}
    values = _read(file) if file else {}
    values |= {name: key for name, var in _ENVIRONMENT.items() if (key := os.environ.get(var))}
    given = {name: value for name, value in flags.items() if name in Deployment.model_fields}
    limit_flags = {name: value for name, value in flags.items() if name in _LIMIT_NAMES}
    given["limits"] = given.get("limits", {}) | limit_flags
    for name in ("limits", "family_options"):  # flags change these key by key
        changes = given.pop(name, {})
        if isinstance(values.setdefault(name, {}), dict):
            values[name] |= changes
    return _validate(values | given, file, flags)


def model_options_of(keywords: Mapping[str, Any]) -> ModelOptions:
    """From Python's keyword arguments. Those that no flag has are the family's own."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keywords.items()}
    values = {name: given.pop(name) for name in _MODEL_NAMES.intersection(given)}
    values["family_options"] = {**values.get("family_options", {}), **given}
    return _validate(values, None, {}).model_options


def _validate(values: dict[str, Any], file: Path | None, flags: Mapping[str, Any]) -> Deployment:
    try:
        return Deployment.model_validate(values)
    except ValidationError as error:
        faults = (_explain(fault, file, flags) for fault in error.errors(include_input=False))
        raise SetupError("\n".join(faults)) from None


def _explain(fault: Mapping[str, Any], file: Path | None, flags: Mapping[str, Any]) -> str:
    keys = [str(key) for key in fault["loc"] if not isinstance(key, int)]
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        known = [*Deployment.model_fields, *(f"limits.{name}" for name in _LIMIT_NAMES)]
        near = difflib.get_close_matches(".".join(keys), known, n=1)
        return f"{file}: unknown key {'.'.join(keys)!r}." + "".join(f" Is it {k}?" for k in near)
    reason = fault["msg"].removeprefix("Value error, ")
    if keys[-1] in flags and keys[-1] != "family_options":
        return f"--{keys[-1].replace('_', '-')}: {reason}."
    return f"{f'{file}: ' if file else ''}{'.'.join(keys)}: {reason}."


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for their field to read, so `0123` is no octal and `no` no boolean."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping: dict[Hashable, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.construct_scalar(key_node)).replace("-", "_")
            if key in mapping:
                raise yaml.MarkedYAMLError(None, None, f"{key} is set twice", key_node.start_mark)
            mapping[key] = self.construct_object(value_node, deep=True)
            if key == "api_key" and mapping[key] is None:
                # A template's unset variable must not open the server to everyone.
                raise yaml.MarkedYAMLError(None, None, "api_key is empty", key_node.start_mark)
        return {key: value for key, value in mapping.items() if value is not None}


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            values = yaml.load(stream, _Loader)
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        reason = f"{error.reason} at position {error.position}"
        raise SetupError(f"{file} is not UTF-8 text: {reason}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(values, dict) or "version" not in values:
        if isinstance(values, dict) and not _VLLM_OMNI_KEYS.isdisjoint(values):
            raise SetupError(
                f"{file} is a deploy file of vllm-omni, which lays out that server's stages. "
                "omni-duplex needs none: leave out --deploy-config, and give the file's "
                "duplex_session.max_sessions as --max-sessions."
            )
        raise SetupError(f"{file} must be a YAML mapping with the line 'version: {FILE_VERSION}'.")
    if (version := values.pop("version")) != FILE_VERSION:
        raise SetupError(
            f"{file} has version {version}; this release reads version {FILE_VERSION}."
        )
    return values
