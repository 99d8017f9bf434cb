#!/bin/sh
# Stands in for a build, such as `./gradlew assembleRelease`.
echo "app 1.0" > app.apk
