"""The log-mel spectra that the checkpoint's networks were trained on."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import audio_utils

from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.models.minicpmo.config import MEL_BINS, RATE_HZ

WINDOW, HOP = 400, 160  # Whisper's, in samples
RANGE_LOG10 = 8  # below the peak, where Whisper's floor lies


@cache
def _filters(window: int, bins: int, rate_hz: int, device: torch.device) -> Tensor:
    """[bins, window / 2 + 1], up to 8 kHz."""
    bank = audio_utils.mel_filter_bank(window // 2 + 1, bins, 0, 8000, rate_hz, "slaney", "slaney")
    return torch.from_numpy(bank.T).float().to(device)


def _power(samples: Tensor, window: int, hop: int) -> Tensor:
    taper = torch.hann_window(window, device=samples.device)
    spectrum = torch.stft(samples, window, hop, window=taper, center=False, return_complex=True)
    return torch.view_as_real(spectrum).square().sum(-1)


def log_power(samples: Tensor, bins: int = MEL_BINS) -> Tensor:
    """[B, samples] -> log10 mel power [B, bins, frames], without padding or floor."""
    filters = _filters(WINDOW, bins, RATE_HZ, samples.device)
    return (filters @ _power(samples, WINDOW, HOP)).clamp(min=1e-10).log10()


def whisper_scale(log_mel: Tensor, floor: Tensor) -> Tensor:
    return (torch.maximum(log_mel, floor) + 4) / 4


def whisper_mel(samples: Samples, bins: int) -> Tensor:
    """A whole clip as [bins, samples // HOP]."""
    padded = functional.pad(torch.tensor(samples)[None], (WINDOW // 2,) * 2, "reflect")
    log_mel = log_power(padded, bins)[0, :, :-1]
    return whisper_scale(log_mel, log_mel.max() - RANGE_LOG10)


def reference_mel(samples: Samples) -> Tensor:
    """The Thinker's view of a clip: as if silence followed it."""
    return whisper_mel(np.pad(samples, (0, 2 * WINDOW)), MEL_BINS)[:, : -(-len(samples) // HOP)]


def vocoder_mel(samples_24k: Samples) -> Tensor:
    """[frames, bins] at 50 frames a second: what the flow learned to produce."""
    window, hop = 1920, 480
    padded = functional.pad(torch.tensor(samples_24k)[None], ((window - hop) // 2,) * 2, "reflect")
    magnitudes = (_power(padded, window, hop)[0] + 1e-9).sqrt()
    filters = _filters(window, MEL_BINS, OUTPUT_RATE_HZ, padded.device)
    return (filters @ magnitudes).clamp(min=1e-5).log().T


def speaker_fbank(samples: Samples) -> Tensor:
    """Kaldi's filter bank [frames, bins], less its mean over time."""
    with warnings.catch_warnings(action="ignore"):  # about Kaldi's narrow lowest filters
        bank = audio_utils.mel_filter_bank(
            257, MEL_BINS, 20, 8000, RATE_HZ, None, "kaldi", triangularize_in_mel_space=True
        )
    fbank = audio_utils.spectrogram(
        samples,
        audio_utils.window_function(WINDOW, "povey", periodic=False),
        frame_length=WINDOW,
        hop_length=HOP,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=bank,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
        remove_dc_offset=True,
    ).T
    return torch.from_numpy(fbank - fbank.mean(0))
