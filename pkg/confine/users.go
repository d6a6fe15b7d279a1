package confine

import "hash/fnv"

// UsersPerBlock is how many user ids UserBlock reserves.
const UsersPerBlock = 1 << 16

// UserBlock returns the first of a block of user ids for the installation
// whose state is in dir. The blocks lie in a range that neither distributions
// nor systemd hand out, and need no entry in the host's user database.
func UserBlock(dir string) int {
	const first, blocks = 0x7000_0000, 4094
	h := fnv.New32a()
	h.Write([]byte(dir))
	return first + int(h.Sum32()%blocks)*UsersPerBlock
}
