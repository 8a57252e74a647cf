"""How each storage format turns into a target's ordinary weights."""
