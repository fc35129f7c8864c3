"""Mel spectra on the device, and Whisper's form of them."""

from functools import cache

import torch
from torch import Tensor
from transformers import audio_utils

WINDOW, HOP = 400, 160  # Whisper's, in samples
RANGE_LOG10 = 8  # below the peak, where Whisper's floor lies


@cache
def mel_filters(window: int, bins: int, rate_hz: int, device: torch.device) -> Tensor:
    """[bins, window / 2 + 1], up to 8 kHz."""
    bank = audio_utils.mel_filter_bank(window // 2 + 1, bins, 0, 8000, rate_hz, "slaney", "slaney")
    return torch.from_numpy(bank.T).float().to(device)


def power(samples: Tensor, window: int, hop: int) -> Tensor:
    """[B, samples] -> [B, window / 2 + 1, frames], without padding."""
    taper = torch.hann_window(window, device=samples.device)
    spectrum = torch.stft(samples, window, hop, window=taper, center=False, return_complex=True)
    return torch.view_as_real(spectrum).square().sum(-1)


def log_power(samples: Tensor, bins: int, rate_hz: int) -> Tensor:
    """[B, samples] -> log10 mel power [B, bins, frames], without padding or floor."""
    filters = mel_filters(WINDOW, bins, rate_hz, samples.device)
    return (filters @ power(samples, WINDOW, HOP)).clamp(min=1e-10).log10()


def whisper_scale(log_mel: Tensor, floor: Tensor) -> Tensor:
    return (torch.maximum(log_mel, floor) + 4) / 4
