"""Fourier transforms."""

import torch
from torch import view_as_complex, view_as_real

from ascend.oracles import case

for n in (6, 4, 9):
    case("Fft", lambda x, n: view_as_real(torch.fft.fft(view_as_complex(x), n)), x=(3, 6, 2), n=n)
    case("Ifft", lambda x, n: view_as_real(torch.fft.ifft(view_as_complex(x), n)), x=(6, 2), n=n)
    case("Rfft", lambda x, n: view_as_real(torch.fft.rfft(x, n)), x=(3, 6), n=n)
    case("Irfft", lambda x, n: torch.fft.irfft(view_as_complex(x), n), x=(3, 4, 2), n=n)


def _planes(x, inverse):
    transform = torch.fft.ifft2 if inverse else torch.fft.fft2
    return view_as_real(transform(view_as_complex(x.view(-1, 3, 4, 2)))).reshape(x.shape)


def _stft(x, n, hop, window, out):
    window = torch.ones(n, dtype=x.dtype) if window is None else window
    spectra = torch.stft(x, n, hop, len(window), window, center=False, return_complex=True)
    return view_as_real(spectra).reshape(out or (*spectra.shape, 2))


case("Fft2", _planes, x=(2, 3, 4, 2), rows=3, columns=4, inverse=False)
case("Fft2", _planes, x=(48,), rows=3, columns=4, inverse=True)
case("Stft", _stft, x=(2, 21), n=8, hop=3, window=(5,))
case("Stft", _stft, x=(13,), n=5, hop=4, window=None, out=(18,))
