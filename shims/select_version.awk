# Reads the core library's symbols, and prints a FORWARD line for each export of the array library
# in ABI `version`. src/hetu/exports.rs defines abi_<DLArray size>_<first>to<end>_c_runtime__<name>.
$NF ~ /^abi_/ {
    separator = index($NF, "__")
    prefix = substr($NF, 1, separator - 1)
    split(prefix, fields, "_")
    split(fields[3], range, "to")
    is_in_range = version >= range[1] + 0 && (range[2] == "" || version < range[2] + 0)
    if (is_in_range && fields[2] == (version < 6 ? 40 : 48))
        print "FORWARD(" prefix ", " substr($NF, separator + 2) ")"
}
