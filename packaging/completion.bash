# Completion of tilec for bash, and for zsh after `bashcompinit`. The words come from its help.

_tilec() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} words
    local help=("${COMP_WORDS[0]}" "${COMP_WORDS[1]}" --help)
    if ((COMP_CWORD == 1)); then
        words="$("${COMP_WORDS[0]}" --help | awk '/^  [a-z]/ { print $1 }') --help --version"
    elif [[ $current == -* ]]; then
        words=$("${help[@]}" 2>/dev/null | awk '/^  -/ { print $1 }')
    elif [[ $previous == --* ]]; then
        # A capitalised choice, such as N, is a placeholder.
        words=$("${help[@]}" 2>/dev/null | awk -v option="$previous" \
            '$1 == option && $2 ~ /\|/ { gsub(/\|/, "\n", $2); print $2 }' | grep -v '^[A-Z.]')
    fi
    # With no match, the shell offers file names.
    # shellcheck disable=SC2207
    COMPREPLY=($(compgen -W "$words" -- "$current"))
}

complete -o default -F _tilec tilec
