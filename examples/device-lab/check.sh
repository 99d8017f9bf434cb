# A chore for every host.
echo "$MATCHYARD_BOT_ID runs $(uname -s)"
