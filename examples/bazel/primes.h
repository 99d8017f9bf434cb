#pragma once

/* The smallest prime that divides n, which is 2 or more. */
unsigned long smallest_factor(unsigned long n);
