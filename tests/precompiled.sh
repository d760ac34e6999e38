#!/bin/bash
# Stands in for g++ in a whole suite, so that torch's header is parsed once and not for each step.
# tests/conftest.py links to it from a folder of its own, which it puts first in PATH.
here=$(dirname "$0")
PATH=${PATH//"$here:"/}
[[ $1 == */step.cpp ]] || exec g++ "$@"

flags=()
for word in "${@:2}"; do
  [[ $word == -o ]] && break
  flags+=("$word")
done
header=$here/$(cksum <<<"${flags[*]}" | tr ' ' -).h
(
  flock 9
  if [[ ! -e $header.gch ]]; then
    echo '#include <torch/csrc/inductor/cpp_prefix.h>' >"$header"
    g++ "${flags[@]}" -w -x c++-header "$header" -o "$header.new" && mv "$header.new" "$header.gch"
  fi
) 9>"$header.lock"
exec g++ -include "$header" "$@" -w
