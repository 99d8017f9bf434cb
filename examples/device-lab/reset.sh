#!/bin/sh
# The bot runs this before it lends a phone. A real one would clear the phone's apps and check its battery.
if [ -e "$1/$MATCHYARD_DEVICE.stuck" ]; then
  echo "it does not answer" >&2
  exit 1
fi
