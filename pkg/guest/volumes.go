package guest

// VolumeSlots is how many spare drives a guest has for volumes. Firecracker cannot add one later.
const VolumeSlots = 4

// VolumeRoot is the path that has a guest serve a volume's files in place of its own.
const VolumeRoot = "/"

// DriveBytes is the size of a spare drive, which is above that of any disk or volume.
// The guest tells its drives apart by that, since VMMs differ in how they order and name them.
func DriveBytes(slot int) int64 { return 1<<40 + int64(slot+1)<<20 }
