"""The private names that this folder uses."""

from torch.optim import _muon

orthogonalise = _muon._zeropower_via_newtonschulz
muon_rate = _muon._adjust_lr
