"""The log-mel spectra that the checkpoint's networks were trained on."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import audio_utils

from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.engine.layers import spectra
from omni_duplex.engine.layers.spectra import HOP, WINDOW
from omni_duplex.models.minicpmo.config import MEL_BINS, RATE_HZ


def whisper_mel(samples: Samples, bins: int) -> Tensor:
    """A whole clip as [bins, samples // HOP]."""
    padded = functional.pad(torch.tensor(samples)[None], (WINDOW // 2,) * 2, "reflect")
    log_mel = spectra.log_power(padded, bins, RATE_HZ)[0, :, :-1]
    return spectra.whisper_scale(log_mel, log_mel.max() - spectra.RANGE_LOG10)


def reference_mel(samples: Samples) -> Tensor:
    """The Thinker's view of a clip: as if silence followed it."""
    return whisper_mel(np.pad(samples, (0, 2 * WINDOW)), MEL_BINS)[:, : -(-len(samples) // HOP)]


def vocoder_mel(samples_24k: Samples) -> Tensor:
    """[frames, bins] at 50 frames a second: what the flow learned to produce."""
    window, hop = 1920, 480
    padded = functional.pad(torch.tensor(samples_24k)[None], ((window - hop) // 2,) * 2, "reflect")
    magnitudes = (spectra.power(padded, window, hop)[0] + 1e-9).sqrt()
    filters = spectra.mel_filters(window, MEL_BINS, OUTPUT_RATE_HZ, padded.device)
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
