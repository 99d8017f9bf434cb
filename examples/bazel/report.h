#pragma once

/* Prints a line such as "12: 2 2 3". */
void print_factors(unsigned long n);
