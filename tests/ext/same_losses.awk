# Checks that two logs of "step N loss X" have the same `steps` losses, to 1e-4, and that they fall.
function fail(text) { print text; failed = 1 }
$1 != "step" { next }
FILENAME == ARGV[1] { expected[$2] = $4; next }
{
    if ($2 != ++count) fail("found step " $2 " in place of " count)
    difference = $4 - expected[$2]
    if ($4 !~ /^[0-9.]+$/ || difference > 1e-4 * $4 || -difference > 1e-4 * $4)
        fail("step " $2 " has loss " $4 " instead of " expected[$2])
    if (count <= 5) early += $4
    if (count > steps - 5) late += $4
}
END {
    if (count != steps) fail("found " count " steps instead of " steps)
    if (late >= early / 2) fail("the loss went from " early / 5 " to " late / 5 " only")
    exit failed
}
