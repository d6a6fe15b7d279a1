# The start of the script that a bash context reads from its channel, which is its standard input.
# languages.py adds each cell.

__end_cell() {
	if (($1)); then
		printf '{"type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' "$1" >&0
	fi
	printf '\n' >&0
}

# An interrupt leaves the cell, or the function that it is in. The server repeats it until the cell has ended.
trap '[[ -z ${BASH_SOURCE[0]-} || ${FUNCNAME[0]-} == __end_cell ]] || return 130' INT
shopt -s expand_aliases
__end_cell 0
