#!/bin/bash
printed=$(su clerk -s /bin/sh -c /usr/local/bin/report)
echo "In $PWD, the report printed: $printed"
if [ "$printed" = "42 EUR" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
