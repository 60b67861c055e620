#!/bin/bash
set -e
mkdir -p /usr/local/bin
cat > /usr/local/bin/report <<'END'
#!/bin/sh
awk -F, 'NR > 1 { total += $3 } END { print total, ENVIRON["CURRENCY"] }' /srv/shop/orders.csv
END
chmod 755 /usr/local/bin/report
echo 'clerk:x:1001:1001::/:/bin/sh' >> /etc/passwd
