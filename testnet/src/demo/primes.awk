# Counts the primes in one part of the input. Each part has `lines` lines.
NR > (part - 1) * lines && NR <= part * lines {
    n = $1 + 0
    divisor = 3
    while (divisor * divisor <= n && n % divisor != 0)
        divisor += 2
    if (n % 2 == 1 && divisor * divisor > n)
        primes++
}
END { print primes + 0 }
