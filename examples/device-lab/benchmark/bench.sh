#!/bin/sh
# Stands in for a benchmark. A real one would push a program to the phone and time it.
echo "ran the $1 build on $MATCHYARD_DEVICE_PHONE at $MATCHYARD_BOT_ID" | tee result.txt
