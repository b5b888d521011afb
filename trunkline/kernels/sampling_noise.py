"""The constants of the sampling noise. All backends share them, so that a seed selects the same token on each.

Token `t` gets the uniform variate `(top NOISE_BITS of hash(hash(t) ^ seed) + 0.5) / 2**NOISE_BITS`. `hash` is two
rounds of xor-shift by 16 and multiplication, followed by a final xor-shift. The token with the largest `weight /
-log(uniform)` is selected. Unlike inverse-CDF sampling, this exponential race rarely changes its result when rounding
perturbs the weights.
"""

HASH_MULTIPLIER_1 = 0x7FEB352D
HASH_MULTIPLIER_2 = 0x45D9F3B5
NOISE_BITS = 23
