#!/bin/sh
# Stands in for a test. A real one would run `adb install app.apk` and `adb shell am instrument`.
set -e
app=$(cat app.apk)
echo "$MATCHYARD_EACH_DEVICE_PHONE_MODEL: $app passed on $MATCHYARD_DEVICE_PHONE" | tee result.txt
