#!/bin/sh
# Calls one tool and prints the reply. Needs only sh and curl.
#
#   call_tool.sh TOOL [JSON]      JSON is the arguments, or - to read them from stdin
#   call_tool.sh --list           the tools on offer; this is no call
#
# Exit codes: 0 ok, 1 refused or unavailable, 2 invalid, 3 a fault of the service,
# 4 the server cannot be reached or refuses the token.

set +aex
LC_ALL=C

# These stand here because sh cannot find the folder of a link's target. Keep this file private.
tools_url=@TOOLS_URL@
curl_settings=@CURL_SETTINGS@

newline='
'

fail() {
    printf 'call_tool.sh: %s\n' "$2" >&2
    exit "$1"
}

# The server may never have seen the call, so only the report file of a run's command can clear the agent.
lose() {
    [ -z "${EVALENV_REPORT_FILE-}" ] || printf '{"lost_call": true}\n' >>"$EVALENV_REPORT_FILE"
    fail 4 "$1"
}

read_stdin() {
    while IFS= read -r line; do printf '%s\n' "$line"; done
    printf '%s' "$line"
}

percent_encoded() {
    text=$1
    while [ -n "$text" ]; do
        rest=${text#?}
        byte=${text%"$rest"}
        case $byte in
        [a-z0-9_]) printf '%s' "$byte" ;;
        *) printf '%%%02X' $(($(printf '%d' "'$byte") & 255)) ;;
        esac
        text=$rest
    done
}

# Process ids and clocks repeat between containers, and a repeated key would get another call's reply.
random_key() {
    key=
    while [ ${#key} -lt 32 ] && IFS= read -r noise; do
        while [ ${#key} -lt 32 ] && [ -n "$noise" ]; do
            rest=${noise#?}
            case $noise in [A-Za-z0-9]*) key=$key${noise%"$rest"} ;; esac
            noise=$rest
        done
    done </dev/urandom
    printf '%s' "$key"
}

# Without sleep, curl does the waiting: between two tries at a file that cannot exist.
pause() {
    sleep "$1" 2>/dev/null || curl -q -s --retry 1 --retry-all-errors --retry-delay "$1" file:///dev/null/none 2>/dev/null
}

# Prints the body, and the HTTP status on a line after it. The token reaches curl by descriptor, not as an argument.
request() {
    if [ -z "$tool" ]; then set -- --url "$tools_url"; else set -- --data-binary @- --url "$tools_url/$tool"; fi
    printf '%s' "$arguments" | curl -q --silent --globoff --config /dev/fd/3 --connect-timeout 10 --max-time 120 \
        --header 'Content-Type: application/json' --header 'Expect:' --header "Idempotency-Key: $key" \
        --write-out '\n%{http_code}' "$@" 3<<END
$curl_settings
END
}

case $#:${1-} in
1:--list) set -- "" "" ;;
[12]: | [12]:-*) fail 2 "usage: call_tool.sh TOOL [JSON]" ;;
[12]:*) ;;
*) fail 2 "usage: call_tool.sh TOOL [JSON]. Quote the JSON as one word, or give - and send it on stdin." ;;
esac
command -v curl >/dev/null 2>&1 || fail 4 "curl is not installed, so no call was made"
tool=$(percent_encoded "$1")
arguments=${2-"{}"}
if [ "$arguments" = - ]; then arguments=$(read_stdin); fi
key=$(random_key)
[ ${#key} -eq 32 ] || fail 4 "cannot read /dev/urandom, so no call was made"

for seconds in 0 1 1 2 4 7; do
    [ "$seconds" = 0 ] || pause "$seconds"
    response=$(request)
    curl_code=$?
    status=${response##*"$newline"}
    case $curl_code:$status in
    0:408 | 0:429 | 0:5??) ;;
    0:*) break ;;
    51:* | 60:* | 77:*) lose "the certificate of $tools_url is not trusted. Set CURL_CA_BUNDLE to its issuer's." ;;
    esac
done
if [ "$curl_code" -ne 0 ]; then
    lose "no reply from $tools_url (curl's exit code $curl_code). The call may or may not have been made."
fi

# The server writes the outcome first, so nothing in a result can stand in its place.
reply=${response%"$newline"*}
case $status:$reply in
'200:{"outcome":"ok",'* | '200:{"tools":'*) code=0 ;;
'200:{"outcome":"refused",'* | '200:{"outcome":"unavailable",'*) code=1 ;;
'200:{"outcome":"invalid",'*) code=2 ;;
'200:{"outcome":"fault",'* | '503:{"outcome":"fault",'*) code=3 ;;
413:*) fail 2 "the arguments are too large, so no call was made" ;;
401:*) fail 4 "the server refuses the token: it has expired, or its attempt is finished" ;;
5??:*) lose "HTTP $status from $tools_url is no tool's reply: $(printf '%.500s' "$reply")" ;;
*) fail 4 "HTTP $status from $tools_url is no tool's reply: $(printf '%.500s' "$reply")" ;;
esac
printf '%s\n' "$reply"
exit "$code"
