#!/bin/sh
# Speaks a description, transcribes it, and draws it. Writes description.mp3 and picture.png in the working directory.
set -eu
API=${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}
call() { curl --silent --show-error --fail-with-body --header "Authorization: Bearer ${OPENAI_API_KEY:-none}" "$@"; }

call "$API/audio/speech" --header 'Content-Type: application/json' \
    --data '{"input": "a red circle on a white background"}' --output description.mp3

call "$API/audio/transcriptions" --form file=@description.mp3 --form response_format=text

url=$(call "$API/images/from-speech" --form file=@description.mp3 --form response_format=url --form seed=0 |
    sed 's/.*"url":"\([^"]*\)".*/\1/')
call "$url" --output picture.png
