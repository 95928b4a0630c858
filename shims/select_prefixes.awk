# Reads the core library's symbols, and prints a FORWARD line for each <prefix>__<name> whose prefix
# is in the list `prefixes`. If several prefixes have a name, the last in the list is used.
BEGIN {
    for (rank = split(prefixes, list); rank > 0; rank--)
        prefix_ranks[list[rank]] = rank
}
split($NF, parts, "__") == 2 && prefix_ranks[parts[1]] > name_ranks[parts[2]] + 0 {
    name_ranks[parts[2]] = prefix_ranks[parts[1]]
}
END {
    for (name in name_ranks)
        if (name_ranks[name])
            print "FORWARD(" list[name_ranks[name]] ", " name ")" | "sort"
}
