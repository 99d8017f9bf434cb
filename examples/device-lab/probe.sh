#!/bin/sh
# The bot's device probe: each FOLDER/SERIAL.json stands for an attached phone.
comma=
printf '['
for file in "$1"/*.json; do
  [ -e "$file" ] || continue
  printf '%s{"handle": "%s", "properties": %s}' "$comma" "$(basename "$file" .json)" "$(cat "$file")"
  comma=,
done
echo ']'
