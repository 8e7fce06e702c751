#!/usr/bin/env bash
# Installs a finished build, and uses it in each way that a new user would. Usage: c.sh BUILD_FOLDER
build=$(realpath "${1:?expected a build folder}")
source "$(dirname "$0")/common.sh"
unset CFLAGS # these programs take the system's own headers
cp "$checkout"/examples/mlp.c "$checkout"/tests/install/consumer/* .

quietly cmake --install "$build" --prefix "$scratch/first"
mv first moved
PKG_CONFIG_PATH=$(dirname "$(find "$scratch/moved" -name ffnkit.pc)")
export PKG_CONFIG_PATH
library=$(pkg-config --variable=libdir ffnkit)

nm -D --defined-only "$library/libffnkit.so" | awk '{print $3}' | LC_ALL=C sort >exported
diff "$checkout/tests/install/symbols.txt" exported || fail "the exported symbols differ from symbols.txt"
readelf -d "$library/libffnkit.so" | grep -qF 'soname: [libffnkit.so.0]' || fail "the soname has changed"
nm -g --defined-only "$library/libffnkit.a" | awk 'NF == 3 && $2 !~ /[VWu]/ && $3 !~ /^(ffn_|_Z|__)/' >unprefixed
[[ ! -s unprefixed ]] || fail "the archive has names that could clash with a program's: $(cat unprefixed)"
echo "ok: symbols"

strict=(-Wall -Wextra -Wpedantic -Werror)
read -ra shared <<<"$(pkg-config --cflags --libs ffnkit) -Wl,-rpath,$library"
read -ra static <<<"$(pkg-config --static --cflags --libs ffnkit | sed 's/-lffnkit/-l:libffnkit.a/')"
cc -std=c99 "${strict[@]}" mlp.c "${shared[@]}" -o c_shared
cc -std=c99 "${strict[@]}" mlp.c "${static[@]}" -o c_static
c++ -std=c++11 "${strict[@]}" mlp.cpp "${shared[@]}" -o cpp_shared
for program in c_shared c_static cpp_shared; do expect_mlp "pkg-config, $program" "./$program"; done

build_with_cmake() {
  local name=$1
  quietly cmake -S . -B "$name" "${@:2}"
  quietly cmake --build "$name" -j "$(getconf _NPROCESSORS_ONLN)"
  for program in shared static; do expect_mlp "$name, $program" "$name/$program"; done
}
build_with_cmake find_package_c -DLANGUAGE=C -DCMAKE_PREFIX_PATH="$scratch/moved"
build_with_cmake find_package_cpp -DLANGUAGE=CXX -DCMAKE_PREFIX_PATH="$scratch/moved"
# shellcheck disable=SC2086 # a list of options, as for pip
build_with_cmake add_subdirectory -DLANGUAGE=CXX -DFFNKIT_SOURCE="$checkout" ${CMAKE_ARGS:-}
